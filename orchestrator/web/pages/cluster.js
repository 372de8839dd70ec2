// Quarantined nodes, and the image cache.

import { ActionButton } from "../components/action-button.js";
import { RelativeTime, Badge, Card, EmptyState, JobLink, Placeholder } from "../components/basics.js";
import { Table } from "../components/table.js";
import { getJson } from "../lib/api.js";
import { formatBytes, formatCount, formatTimestamp } from "../lib/format.js";
import { useResource, useTitle } from "../lib/hooks.js";
import { html } from "../lib/html.js";

const NODE_COLUMNS = [
  { title: "Node", class: "mono", renderCell: (entry) => entry.node },
  { title: "Cluster", class: "optional", renderCell: (entry) => entry.cluster },
  { title: "Reason", class: "wrap", renderCell: (entry) => entry.reason },
  { title: "Evidence", class: "optional", renderCell: (entry) => entry.job && html`<${JobLink} id=${entry.job} />` },
  { title: "Since", class: "quiet optional", renderCell: (entry) => html`<${RelativeTime} time=${entry.since} />` },
  { title: "Until", class: "quiet optional", renderCell: (entry) => formatTimestamp(entry.until) },
  {
    title: "",
    class: "narrow",
    renderCell: ({ node, cluster }) =>
      html`<${ActionButton} path="v1/nodes/clear" body=${{ nodes: [node], cluster }}>Clear<//>`,
  },
];

const IMAGE_COLUMNS = [
  {
    title: "Image",
    class: "wrap",
    renderCell: (image) => html`${image.name}${image.dynamo && html`<small>with Dynamo ${image.dynamo}</small>`}`,
  },
  { title: "State", renderCell: (image) => html`<${Badge} label=${image.state} /><small>${image.detail}</small>` },
  { title: "Architecture", class: "optional", renderCell: (image) => image.architecture },
  {
    title: "Digest",
    class: "mono optional",
    renderCell: (image) => html`<span title=${image.digest}>${image.digest.slice(0, 19)}</span>`,
  },
  { title: "Size", class: "number", renderCell: (image) => formatBytes(image.size) },
  {
    title: "Last used",
    class: "quiet optional",
    renderCell: (image) => image.used_at && html`<${RelativeTime} time=${image.used_at} />`,
  },
  {
    title: "Needed by",
    class: "optional",
    renderCell: (image) => (image.jobs.length ? formatCount(image.jobs.length, "job") : null),
  },
];

export function NodesPage() {
  useTitle("Nodes");
  const { data: entries, error } = useResource((signal) => getJson("v1/nodes", {}, signal), [], 5);
  if (!entries) return html`<${Placeholder} error=${error} />`;
  return html`
    <${Card} title="Quarantined nodes">
      ${
        entries.length
          ? html`<${Table}
              columns=${NODE_COLUMNS}
              rows=${entries}
              getKey=${({ cluster, node }) => `${cluster} ${node}`}
            />`
          : html`<${EmptyState}>No node is quarantined.<//>`
      }
    <//>
  `;
}

export function ImagesPage() {
  useTitle("Images");
  const { data: caches, error } = useResource((signal) => getJson("v1/images", {}, signal), [], 15);
  if (!caches) return html`<${Placeholder} error=${error} />`;
  return (caches.length ? caches : [{ images: [] }]).map((cache) => html`<${ImageCacheCard} ...${cache} />`);
}

const ImageCacheCard = ({ cluster, images, error }) => html`
  <${Card} title="Images" subtitle=${cluster}>
    ${
      images.length
        ? html`<${Table} columns=${IMAGE_COLUMNS} rows=${images} />`
        : html`<${EmptyState}>
            ${error ?? html`No image is cached. A submit imports what it needs, and so does <code>slurmserve images import</code>.`}
          <//>`
    }
  <//>
`;
