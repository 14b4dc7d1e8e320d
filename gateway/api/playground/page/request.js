// Reads the fields as a chat request.
"use strict";

class Mistake extends Error {
  constructor(fieldId, message) {
    super(message);
    this.field = byId(fieldId);
  }
}

// Where the APIs put a schema: in a response format, in a tool, or in a whole request.
const WRAPPERS = [
  "response_format", "text", "format", "json_schema", "schema", "value",
  "function", "parameters", "input_schema",
];
const SCHEMA_TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"];
const SCHEMA_KEYWORDS = [
  "properties", "patternProperties", "additionalProperties", "required", "items", "prefixItems",
  "enum", "const", "pattern", "anyOf", "oneOf", "allOf", "not", "if", "$ref",
];

const isObject = (value) => value?.constructor === Object;

function isSchema(value) {
  const typed = [value.type].flat().some((type) => SCHEMA_TYPES.includes(type));
  return typed || SCHEMA_KEYWORDS.some((keyword) => keyword in value);
}

// A validator ignores keys that it does not know, so a wrapper or an example would allow anything.
function schemaInside(value) {
  if (!isObject(value)) return undefined;
  return isSchema(value) ? value : WRAPPERS.map((name) => schemaInside(value[name])).find(Boolean);
}

// JavaScript would round an integer above 2^53.
function keepDigits(_, value, context) {
  return typeof value === "number" && context ? JSON.rawJSON(context.source) : value;
}

function readSchema(typed) {
  let pasted;
  try {
    pasted = JSON.parse(typed.trim().replace(/^```\w*|```$/g, ""), keepDigits);
  } catch (error) {
    throw new Mistake("grammar", `The schema is not valid JSON. ${error.message}`);
  }
  const schema = schemaInside(pasted);
  if (schema) return schema;
  const example = '{"type": "object", "properties": {"city": {"type": "string"}}}';
  throw new Mistake("grammar", `This is not a schema, so it would allow any answer. A schema looks like ${example}.`);
}

function readFormat() {
  const [type, typed] = [byId("format").value, byId("grammar").value];
  if (byId("grammar-field").hidden) return type ? { type } : undefined;
  if (!typed.trim()) throw new Mistake("grammar", "Fill in Schema or pattern, or set Format to Text.");
  if (type === "regex") return { type, value: typed.replace(/^\n+|\n+$/g, "") };
  return { type: "json_schema", json_schema: { name: "answer", schema: readSchema(typed) } };
}

function readNumber(id, rule) {
  if (!byId(id).validity.valid) throw new Mistake(id, rule);
  return byId(id).value === "" ? undefined : byId(id).valueAsNumber;
}

function readStops() {
  const typed = byId("stop").value;
  if (!typed) return undefined;
  for (const json of [typed, `["${typed}"]`]) {
    try {
      const stops = JSON.parse(json);
      if (Array.isArray(stops) && stops.length && stops.every((one) => typeof one === "string")) return stops;
    } catch { /* not in this form */ }
  }
  return [typed];
}

// All but the model. Throws a Mistake.
function readRequest(messages) {
  const system = byId("system").value;
  return {
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    stream: true,
    temperature: readNumber("temperature", "Temperature must be a number, 0 or more."),
    max_tokens: readNumber("limit", "Max tokens must be a whole number, 1 or more."),
    stop: readStops(),
    response_format: readFormat(),
  };
}
