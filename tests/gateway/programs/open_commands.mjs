// As open_commands.py, through the JavaScript SDK.
import { Sandbox } from "e2b";

const [sandbox, count, command, ending] = process.argv.slice(2);
const options = { timeoutMs: 600_000, requestTimeoutMs: 300_000 };

const box = await Sandbox.connect(sandbox);
const held = await Promise.all(
  Array.from({ length: Number(count) }, (_, n) =>
    box.commands.run(command, { envs: { N: String(n) }, background: true, ...options }),
  ),
);
await box.commands.run(ending, options);
const results = await Promise.all(held.map((each) => each.wait()));
console.log(JSON.stringify(results.map((each) => each.stdout)));
