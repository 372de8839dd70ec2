// The OpenAPI document as a page, with a command for each route that can be pasted into a shell.

import { Badge, Card, InlineCode, Placeholder } from "../components/basics.js";
import { Table } from "../components/table.js";
import { getJson } from "../lib/api.js";
import { useResource, useTitle } from "../lib/hooks.js";
import { html } from "../lib/html.js";
import { buildQueryString } from "../lib/router.js";

const SUBMIT_PATH = "/v1/jobs";
const TOKEN_COMMAND =
  '(umask 077; echo "Authorization: Bearer $(slurmserve token create my-token --full)" > token-header)';

const FIELD_COLUMNS = [
  {
    title: "Name",
    class: "mono wrap",
    renderCell: (field) => html`${field.name}${field.required && html`<small class="below">required</small>`}`,
  },
  {
    title: "Type",
    class: "mono wrap optional",
    renderCell: (field) =>
      html`<${SchemaType} schema=${field.schema} />${field.in && html`<small>in ${field.in}</small>`}`,
  },
  { title: "Default", class: "mono optional", renderCell: (field) => JSON.stringify(field.schema.default) },
  {
    title: "Description",
    class: "wrap",
    renderCell: (field) => html`<${InlineCode} text=${field.description ?? field.schema.description} />`,
  },
];

export function ReferencePage() {
  useTitle("API");
  const { data, error } = useResource(loadReference, []);
  if (!data) return html`<${Placeholder} error=${error} />`;
  const { api, values } = data;
  const operations = Object.entries(api.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({ ...operation, method, path })),
  );
  const submitOperation = operations.find(({ method, path }) => method === "post" && path === SUBMIT_PATH);
  return html`
    <div class="title">
      <h1>REST API</h1>
      <span class="mono quiet">OpenAPI ${api.openapi} at /openapi.json</span>
    </div>
    <${Card} title="Submit a job" class="quick-start">
      <p><${InlineCode} text=${api.info.description} /></p>
      <p>Create a token on the daemon's machine. The file keeps it out of the process list.</p>
      <pre>${TOKEN_COMMAND}</pre>
      <p>
        Then submit a recipe by its path on that machine. The response has the job's id in <code>jobs[0].job</code>.
      </p>
      <pre>${buildCurlCommand(submitOperation, values)}</pre>
    <//>
    ${[...Map.groupBy(operations, ({ tags }) => tags[0])].map(
      ([tag, group]) =>
        html`<${Card} title=${tag[0].toUpperCase() + tag.slice(1)}>
          ${group.map((operation) => html`<${ApiOperation} operation=${operation} values=${values} />`)}
        <//>`,
    )}
    <${Card} title="Schemas">
      ${Object.keys(api.components.schemas)
        .sort()
        .map((name) => html`<${ApiSchema} name=${name} schema=${api.components.schemas[name]} />`)}
    <//>
  `;
}

/** Return the document, and a value for each required parameter. They name a real job and sweep if there is one. */
async function loadReference(signal) {
  const [api, { jobs }, { sweeps }] = await Promise.all([
    getJson("openapi.json", {}, signal),
    getJson("v1/jobs", { state: "succeeded", limit: 1 }, signal),
    getJson("v1/sweeps", { limit: 1 }, signal),
  ]);
  const job = jobs[0]?.job ?? "JOB";
  const point = jobs[0]?.points[0]?.point ?? "POINT";
  const sweep = sweeps[0]?.sweep ?? "SWEEP";
  return {
    api,
    values: { job, ref: job, run: job, a: job, b: job, point, sweep, name: "supervisor", pattern: "WARN" },
  };
}

const quoteShellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function buildCurlCommand({ method, path, parameters = [], requestBody }, values) {
  // A command that changes something keeps its placeholders, so that pasting it cannot affect a real job.
  const getValue = (name) => (method === "get" && values[name]) || name.toUpperCase();
  const required = parameters.filter((parameter) => parameter.required && parameter.in === "query");
  const search = buildQueryString(Object.fromEntries(required.map(({ name }) => [name, getValue(name)])));
  const url = location.origin + path.replace(/\{(\w+)\}/g, (_, name) => encodeURIComponent(getValue(name))) + search;
  const command = `curl ${method === "get" ? "" : `-X ${method.toUpperCase()} `}-H @token-header ${quoteShellWord(url)}`;
  const body = requestBody?.content["application/json"].example;
  return body
    ? `${command} \\\n  -H 'Content-Type: application/json' -d ${quoteShellWord(JSON.stringify(body))}`
    : command;
}

function SchemaType({ schema = {} }) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").at(-1);
    const revealSchema = () =>
      Object.assign(document.getElementById(`schema-${name}`), { open: true }).scrollIntoView({ block: "center" });
    return html`<button class="link mono" onClick=${revealSchema}>${name}</button>`;
  }
  if (schema.anyOf)
    return schema.anyOf.map((item, index) => html`${index > 0 && " | "}<${SchemaType} schema=${item} />`);
  if (schema.enum) return schema.enum.join(" | ");
  if (schema.type === "array") return html`[<${SchemaType} schema=${schema.items} />]`;
  return schema.type ?? "any";
}

const FieldTable = ({ fields }) => fields.length > 0 && html`<${Table} columns=${FIELD_COLUMNS} rows=${fields} />`;

function ApiOperation({ operation, values }) {
  const [summary, ...paragraphs] = (operation.description ?? "").split("\n\n");
  const body = operation.requestBody?.content["application/json"].schema;
  const renderContent = ([mediaType, { schema }], index) =>
    html`${index > 0 && " or "}${mediaType === "application/json" ? html`<${SchemaType} schema=${schema} />` : mediaType}`;
  return html`
    <details class="operation">
      <summary>
        <${Badge} tone=${operation.method} label=${operation.method.toUpperCase()} />
        <span class="mono">${operation.path}</span>
        <span class="quiet"><${InlineCode} text=${summary} /></span>
      </summary>
      ${paragraphs.map((text) => html`<p><${InlineCode} text=${text} /></p>`)}
      <${FieldTable} fields=${operation.parameters ?? []} />
      ${body && html`<p><b>Body </b><${SchemaType} schema=${body} /></p>`}
      ${Object.entries(operation.responses).map(
        ([status, { content = {} }]) =>
          html`<p><b>${status === "default" ? "Error" : status} </b>${Object.entries(content).map(renderContent)}</p>`,
      )}
      <pre>${buildCurlCommand(operation, values)}</pre>
    </details>
  `;
}

function ApiSchema({ name, schema }) {
  const fields = Object.entries(schema.properties ?? {}).map(([field, item]) => ({
    name: field,
    schema: item,
    required: schema.required?.includes(field),
  }));
  return html`
    <details id="schema-${name}">
      <summary>
        <span class="mono">${name}</span><span class="quiet"><${InlineCode} text=${schema.description} /></span>
      </summary>
      <${FieldTable} fields=${fields} />
    </details>
  `;
}
