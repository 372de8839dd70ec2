// The dashboard's sections. `#/NAME` shows `Page`, and `#/NAME/ID` shows `DetailPage`. Both receive {id, query}.
// A section with a `title` appears in the navigation bar.

import { ImagesPage, NodesPage } from "./cluster.js";
import { ComparePage } from "./compare.js";
import { HistoryPage } from "./history/list.js";
import { SeriesPage } from "./history/series.js";
import { JobPage } from "./job/page.js";
import { JobsPage } from "./jobs.js";
import { ReferencePage } from "./reference.js";
import { SweepPage, SweepsPage } from "./sweeps.js";

export const SECTIONS = [
  { name: "jobs", title: "Jobs", Page: JobsPage, DetailPage: JobPage },
  { name: "sweeps", title: "Sweeps", Page: SweepsPage, DetailPage: SweepPage },
  { name: "history", title: "History", Page: HistoryPage, DetailPage: SeriesPage },
  { name: "compare", Page: ComparePage },
  { name: "nodes", title: "Nodes", Page: NodesPage },
  { name: "images", title: "Images", Page: ImagesPage },
  { name: "api", title: "API", Page: ReferencePage },
];
