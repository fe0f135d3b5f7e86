// Writes zod.json: `npm install zod && node zod.mjs > zod.json`. Each type has a value that it takes.
import { z } from "zod";

const [text, int] = [z.string(), z.int()];
const colour = z.enum(["red", "green", "blue"]);
const tagged = (tag) => z.object({ kind: z.literal(tag), size: int });
const tree = z.object({ get children() { return z.array(tree).max(2); } });
const uuid = "123e4567-e89b-42d3-a456-426614174000";

const types = {
  record: [z.record(text, int), { a: 1, "b c": 2 }],
  "record by enum": [z.record(colour, int), { red: 1, green: 2, blue: 3 }],
  "partial record": [z.partialRecord(colour, int), { green: 2 }],
  "record by pattern": [z.record(text.regex(/^x\d+$/), int), { x1: 1, x22: 2 }],
  "record by length": [z.record(text.min(2).max(3), int), { ab: 1 }],
  "record by pattern and length": [z.record(text.regex(/^[a-c]+$/).max(3), int), { ab: 1 }],
  "record by uuid": [z.record(z.uuid(), int), { [uuid]: 1 }],
  "record by email": [z.record(z.email(), int), { "a@b.org": 1 }],
  "record by number": [z.record(z.number(), text), { 1: "a" }],
  "record by union": [z.record(z.union([z.literal("a"), text.startsWith("b")]), int), { a: 1, bc: 2 }],
  "loose record": [z.looseRecord(text.regex(/^x/), int), { x1: 1 }],
  "loose object": [z.looseObject({ a: int }), { a: 1, b: null }],
  catchall: [z.object({ a: int }).catchall(text), { a: 1, b: "c" }],
  optional: [z.object({ a: int.optional(), b: text.nullable(), c: int.default(1) }), { b: null, c: 2 }],
  "discriminated union": [z.discriminatedUnion("kind", [tagged("a"), tagged("b")]), { kind: "b", size: 1 }],
  xor: [z.xor([text, int]), 1],
  intersection: [z.intersection(z.object({ a: int }), z.object({ b: int })), { a: 1, b: 2 }],
  tuple: [z.tuple([text, int]), ["a", 1]],
  "tuple with rest": [z.tuple([text], int), ["a", 1, 2]],
  recursive: [tree, { children: [{ children: [] }] }],
  json: [z.json(), { a: [1, null] }],
  never: [z.object({ a: z.never().optional() }), {}],
  literals: [z.literal(["a", 1, null]), 1],
  template: [z.templateLiteral([int, z.enum(["px", "em"])]), "12px"],
  affixes: [text.startsWith("a").endsWith("z").includes("m"), "a m z"],
  lowercase: [text.lowercase(), "abc"],
  password: [text.regex(/^(?=.*[A-Z])(?=.*\d).{8,}$/), "abcdefG1"],
  int32: [z.int32(), -5],
  float32: [z.float32(), 1.5],
  float64: [z.float64(), -1.5],
  "multiple of": [z.number().positive().multipleOf(0.25), 1.75],
  email: [z.email(), "a.b@c.org"],
  url: [z.url(), "https://a.org/b?c=d"],
  hostname: [z.hostname(), "a.org"],
  uuid: [z.uuid(), uuid],
  guid: [z.guid(), uuid],
  nanoid: [z.nanoid(), "V1StGXR8_Z5jdHi6B-myT"],
  cuid2: [z.cuid2(), "tz4a98xxat96iws9zmbrgj3a"],
  ulid: [z.ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
  emoji: [z.emoji(), "🙂"],
  e164: [z.e164(), "+14155550123"],
  hex: [z.hex(), "c0ffee"],
  base64: [z.base64(), "YWI="],
  base64url: [z.base64url(), "YWI"],
  jwt: [z.jwt(), "eyJhbGciOiJIUzI1NiJ9.e30.c2ln"],
  ipv4: [z.ipv4(), "10.0.0.1"],
  ipv6: [z.ipv6(), "fe80::1"],
  cidrv4: [z.cidrv4(), "10.0.0.0/8"],
  mac: [z.mac(), "00:1A:2B:3C:4D:5E"],
  date: [z.iso.date(), "2024-02-29"],
  time: [z.iso.time(), "12:30:00"],
  datetime: [z.iso.datetime(), "2024-02-29T12:30:00Z"],
  "local datetime": [z.iso.datetime({ local: true }), "2024-02-29T12:30:00"],
  duration: [z.iso.duration(), "P1DT2H"],
};

const lines = Object.entries(types).map(([name, [type, value]]) => {
  const { $schema, ...schema } = z.toJSONSchema(type);
  return `${JSON.stringify(name)}: ${JSON.stringify([schema, type.parse(value)])}`;
});
console.log(`{\n${lines.join(",\n")}\n}`);
