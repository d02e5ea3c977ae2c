// Runs cells as a browser's console does: they may use `await`, and declare a name again.

const fs = require("fs");
const inspector = require("inspector");
const readline = require("readline");
const util = require("util");
const vm = require("vm");

const CHANNEL = 3;
const session = new inspector.Session();
let isTypeScript = false;
let settle = () => {};

function send(type, fields) {
  fs.writeFileSync(CHANNEL, `\n${JSON.stringify({ type, ...fields })}\n`);
}

// V8's console has no modules, so imports become calls of a function that has.
function withoutImports(ts, code) {
  const source = ts.createSourceFile("cell.ts", code, ts.ScriptTarget.Latest);
  const edits = [];
  const replace = (node, text) => edits.unshift([node.getStart(source), node.end, text]);
  (function visit(node) {
    if (ts.isImportDeclaration(node)) replace(node, asDeclarations(ts, node));
    else if (node.kind === ts.SyntaxKind.ImportKeyword) replace(node, "__kernel.load");
    else if (node.kind === ts.SyntaxKind.ExportKeyword) replace(node, "");
    else if (!ts.isImportTypeNode(node)) ts.forEachChild(node, visit);
  })(source);
  return edits.reduce((all, [from, to, text]) => all.slice(0, from) + text + all.slice(to), code);
}

function asDeclarations(ts, { importClause, moduleSpecifier }) {
  const { name, namedBindings: bindings, isTypeOnly } = importClause ?? {};
  const loaded = `await __kernel.load(${JSON.stringify(moduleSpecifier.text)})`;
  const names = (bindings?.elements ?? []).map(
    (each) => `${JSON.stringify((each.propertyName ?? each.name).text)}: ${each.name.text}`,
  );
  if (name) names.push(`default: ${name.text}`);
  const whole = bindings && ts.isNamespaceImport(bindings) ? `, ${bindings.name.text} = ${loaded}` : "";
  return isTypeOnly ? "" : `const {${names}} = ${loaded}${whole};`;
}

function compiled(code) {
  if (!isTypeScript && !/\b(import|export)\b/.test(code)) return code;
  const ts = require("typescript");
  code = withoutImports(ts, code);
  if (!isTypeScript) return code;
  const compilerOptions = { target: "es2022", module: "esnext" };
  const { outputText, diagnostics } = ts.transpileModule(code, { compilerOptions, reportDiagnostics: true });
  if (diagnostics.length) throw new SyntaxError(ts.flattenDiagnosticMessageText(diagnostics[0].messageText, "\n"));
  return outputText;
}

function post(method, parameters) {
  return new Promise((resolve, reject) =>
    session.post(method, parameters, (error, reply) => (error ? reject(error) : resolve(reply))),
  );
}

// The inspector gives only a handle to it. In an array, a promise stays as it is.
async function valueOf(handle) {
  const { result } = await post("Runtime.evaluate", { expression: "__kernel" });
  const functionDeclaration = "function (value) { this.taken = [value] }";
  await post("Runtime.callFunctionOn", { objectId: result.objectId, functionDeclaration, arguments: [handle] });
  await post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  return __kernel.taken;
}

async function evaluate(code) {
  const parameters = { expression: compiled(code), replMode: true, awaitPromise: true, objectGroup: "cell" };
  __kernel.begin = () => (send("started"), post("Runtime.evaluate", parameters));
  const { result, exceptionDetails } = await vm.runInThisContext("__kernel.begin()", { breakOnSigint: true });
  const [value] = await valueOf(exceptionDetails?.exception ?? result);
  if (exceptionDetails) throw value;
  return value;
}

function described(value) {
  const text = typeof value === "string" ? value : util.inspect(value);
  try {
    const isData = Array.isArray(value) || Object.getPrototypeOf(value) === Object.prototype;
    return isData ? { text, json: JSON.parse(JSON.stringify(value)) } : { text };
  } catch {
    return { text };
  }
}

async function run({ number, code, lasting, passing }) {
  Object.assign(process.env, lasting);
  const before = Object.keys(passing).map((name) => [name, process.env[name]]);
  Object.assign(process.env, passing);
  try {
    const value = await new Promise((resolve, reject) => evaluate(code).then(resolve, (settle = reject)));
    if (value !== undefined) send("result", { ...described(value), is_main_result: true });
  } catch (thrown) {
    const error = util.types.isNativeError(thrown) ? thrown : { name: "Error", message: described(thrown).text };
    send("error", { name: `${error.name}`, value: `${error.message}`, traceback: `${error.stack ?? ""}` });
  }
  for (const [name, value] of before) {
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  }
  send("done", { number });
}

module.exports = async (language, load) => {
  isTypeScript = language === "typescript";
  Object.defineProperty(globalThis, "__kernel", { value: { load } });
  session.connect();
  // Or a cell could be done before its output has been written.
  for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);
  process.on("SIGINT", () => settle(new Error("Script execution was interrupted by `SIGINT`")));
  process.on("uncaughtException", (error) => console.error(error));
  const input = fs.createReadStream("", { fd: CHANNEL });
  for await (const line of readline.createInterface({ input })) await run(JSON.parse(line));
  process.exit();
};
