// Drives the real graphile-worker: node graphile.mjs URL SCHEMA COMMAND.
import { createRequire } from "node:module";

const require = createRequire(new URL("../graphile/", import.meta.url));
const { Logger, run, runMigrations, runOnce } = require("graphile-worker");

const [connectionString, schema, command] = process.argv.slice(2);
const options = { connectionString, schema, logger: new Logger(() => () => {}), parsedCronItems: [] };
process.stdin.on("end", () => process.exit(1)).resume(); // never outlives the test

const commands = {
  migrate: () => runMigrations(options),
  // Fails each "flaky" job that is due.
  fail: () => runOnce({ ...options, taskList: { flaky: () => Promise.reject(new Error("boom")) } }),
  // Starts "slow" jobs and never ends them, and runs "quick" ones, printing each payload.
  async work() {
    const taskList = { slow: () => new Promise(() => {}), quick: (payload) => console.log(JSON.stringify(payload)) };
    await (await run({ ...options, taskList, concurrency: 4, pollInterval: 50 })).promise;
  },
};
await commands[command]();
process.exit();
