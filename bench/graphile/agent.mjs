// The agent for graphile-worker. It mirrors ../agent.go; ../protocol.go describes the messages.
import { randomBytes } from "node:crypto";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { Logger, makeWorkerUtils, run } from "graphile-worker";
import pg from "pg";

const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const setup = JSON.parse((await lines.next()).value);

const nanos = () => Number(process.hrtime.bigint()); // one clock for every process
const micros = () => Math.round(nanos() / 1e3);
const times = (n, fn) => Array.from({ length: n }, (_, i) => fn(i));

const pgPool = new pg.Pool({ connectionString: setup.URL, max: setup.Pool });
pgPool.on("error", console.error).on("connect", (client) => client.on("error", console.error));
const tuning = { concurrentJobs: 24, localQueue: { size: 500 }, completeJobBatchDelay: 0, failJobBatchDelay: 0 };
const options = {
  pgPool,
  noHandleSignals: true,
  logger: new Logger(() => (level, message) => {
    if (level === "error" && !setup.FailEvery) console.error(message);
  }),
  preset: {
    worker: {
      ...(setup.Tuned && tuning),
      ...(setup.Concurrency && { concurrentJobs: setup.Concurrency }),
      preparedStatements: !setup.Pooler,
    },
  },
};

function job(batch, i, pad, now) {
  return {
    identifier: batch.Other ? "other" : `task${i % setup.Tasks}`,
    payload: { n: batch.Decoy ? -1 : batch.First + i, at: batch.Stamp ? now : undefined, pad },
    priority: batch.Priority + (i % (batch.Priorities || 1)) || undefined,
    queueName: batch.Lanes ? `lane${i % batch.Lanes}` : undefined,
    jobKey: batch.Keyed ? `key${i}` : undefined,
    runAt: batch.Delay ? new Date(Date.now() + batch.Delay / 1e6) : undefined,
    maxAttempts: setup.FailEvery ? 1 : undefined,
  };
}

// Tuned producers call the SQL functions, prepared, and read back ids instead of whole rows.
function addMany(jobs) {
  if (!setup.Tuned) return utils.addJobs(jobs);
  const specs = jobs.map((j) => ({
    identifier: j.identifier,
    payload: j.payload,
    priority: j.priority,
    queue_name: j.queueName,
    job_key: j.jobKey,
    run_at: j.runAt,
    max_attempts: j.maxAttempts,
  }));
  return pgPool.query({
    name: "add_many",
    text: `select id from graphile_worker.add_jobs(
      array(select json_populate_recordset(null::graphile_worker.job_spec, $1)))`,
    values: [JSON.stringify(specs)],
  });
}

function addWithSQL(db, { identifier, payload }) {
  return db.query({ name: "add", text: "select id from graphile_worker.add_job($1, $2)", values: [identifier, payload] });
}

async function addOne(j, inTx) {
  if (!inTx) return setup.Tuned ? addWithSQL(pgPool, j) : utils.addJob(j.identifier, j.payload);
  const client = await pgPool.connect();
  await client.query("begin");
  await addWithSQL(client, j);
  await client.query("commit");
  client.release();
}

async function enqueue({ Batch: batch, Chunk, Limit }) {
  const pad = randomBytes(batch.Bytes).toString("base64").slice(0, batch.Bytes) || undefined;
  for (const client of await Promise.all(times(batch.Clients, () => pgPool.connect()))) client.release();

  const start = nanos();
  let next = 0;
  const more = () => next < batch.Count && (!Limit || nanos() - start < Limit);
  async function singly() {
    while (more()) {
      const i = next++;
      const early = batch.Rate && start + (i / batch.Rate) * 1e9 - nanos();
      if (early > 0) await sleep(early / 1e6);
      await addOne(job(batch, i, pad, micros()), batch.InTx);
    }
  }
  await Promise.all(times(batch.Clients, singly));
  while (!batch.Clients && more()) {
    const now = micros();
    await addMany(times(Math.min(Chunk, batch.Count - next), () => job(batch, next++, pad, now)));
  }
  return { Count: next, Took: nanos() - start };
}

const tally = { Count: 0, Strays: 0, Waits: [] };
let seen = Buffer.alloc(0);

function handle({ n, at }) {
  if (at) tally.Waits.push((micros() - at) * 1e3);
  if (n < 0) {
    tally.Strays++;
  } else {
    if (n >> 3 >= seen.length) seen = Buffer.concat([seen], (n >> 2) + 1);
    seen[n >> 3] |= 1 << (n & 7);
    tally.Count++;
  }
  if (setup.Holder) return new Promise(() => {});
  if (setup.FailEvery && n % setup.FailEvery === 0) throw new Error("failing as planned");
  if (setup.Sleep && n % (setup.SleepEvery || 1) === 0) return sleep(setup.Sleep / 1e6);
}

let utils, runner;
const operations = {
  enqueue,
  async migrate() {
    utils = await makeWorkerUtils(options);
    await utils.migrate();
  },
  async work() {
    const names = setup.Holder ? ["other"] : times(setup.Tasks, (i) => `task${i}`);
    const taskList = Object.fromEntries(names.map((name) => [name, handle]));
    runner = await run({ ...options, taskList, parsedCronItems: [] });
  },
  async stop() {
    await runner.stop();
    // Without batching, the last outcome may still be on its way.
    while (pgPool.waitingCount || pgPool.idleCount < pgPool.totalCount) await sleep(1);
  },
  progress: () => ({ Count: tally.Count, Strays: tally.Strays }),
  report: () => ({ ...tally, Seen: seen.toString("base64") }),
};

await pgPool.query("select");
console.log("{}");
for await (const line of lines) {
  const request = JSON.parse(line);
  console.log(JSON.stringify((await operations[request.Op](request)) ?? {}));
}
process.exit();
