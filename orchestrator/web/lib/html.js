// The template tag of all components. An interpolated string becomes a text node, and is never parsed as HTML.

import htm from "htm";
import { h } from "preact";

export const html = htm.bind(h);

export const joinClasses = (...names) => names.filter(Boolean).join(" ");
