// Measures BullMQ on Node.js with the same steps as `measure_adapter_throughput` in suites/durable.py.
// Arguments: REDIS_PORT SCALE
const { Queue, Worker } = require("bullmq");
const { randomBytes } = require("node:crypto");

const DAY_MS = 86_400_000;
const PAYLOAD = { order: 12345678, reason: "payment not received" };

const [port, scale] = process.argv.slice(2).map(Number);
const jobCount = Math.ceil(10_000 * scale);
const connection = { host: "127.0.0.1", port };
const queue = new Queue("t", { connection });

function buildJobOptions(delayMs) {
  return { jobId: `order-${randomBytes(5).toString("hex")}`, delay: delayMs, removeOnComplete: true };
}

// Each operation below resolves to the number of jobs that it scheduled or handled.

async function scheduleBulk(delayMs) {
  const buildJob = () => ({ name: "t", data: PAYLOAD, opts: buildJobOptions(delayMs) });
  await queue.addBulk(Array.from({ length: jobCount }, buildJob));
  return jobCount;
}

async function scheduleConcurrently(callerCount) {
  const deadlineMs = performance.now() + 1000 * scale;
  let scheduledCount = 0;
  async function scheduleUntilDeadline() {
    do {
      await queue.add("t", PAYLOAD, buildJobOptions(DAY_MS));
      scheduledCount++;
    } while (performance.now() < deadlineMs);
  }
  await Promise.all(Array.from({ length: callerCount }, scheduleUntilDeadline));
  return scheduledCount;
}

function drain() {
  let handledCount = 0;
  return new Promise((resolve) => {
    const handleJob = async () => ++handledCount === jobCount && resolve(jobCount);
    new Worker("t", handleJob, { connection, concurrency: 100 });
  });
}

async function measureRate(operation) {
  const startMs = performance.now();
  const count = await operation();
  return (count / (performance.now() - startMs)) * 1000;
}

async function main() {
  await scheduleBulk(DAY_MS);
  const rates = {
    "single/s": await measureRate(() => scheduleConcurrently(1)),
    "64 callers/s": await measureRate(() => scheduleConcurrently(64)),
    "bulk/s": await measureRate(() => scheduleBulk(1)),
    "drain/s": await measureRate(drain),
  };
  console.log(JSON.stringify(rates));
  process.exit();
}

main();
