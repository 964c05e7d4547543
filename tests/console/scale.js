// Measures the console with many topics and groups. It asserts no time: `ci/console-check scale`.

import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { click, Harness, screenshot, shows } from "./harness.js";

const RUNS = 9;
const count = process.argv[2];

/** Prints the median and the longest time of `action`. */
async function measure(name, action, runs = RUNS) {
  const times = [];
  for (let run = 0; run < runs; run++) {
    const start = performance.now();
    await action(run);
    times.push(Math.round(performance.now() - start));
  }
  times.sort((a, b) => a - b);
  console.log(`${name}: median ${times[runs >> 1]} ms, longest ${times.at(-1)} ms`);
}

const harness = await Harness.start();
try {
  const fill = new URL("fill.py", import.meta.url).pathname;
  execFileSync(process.env.PYTHON, [fill, harness.bootstrap, count], { stdio: "inherit" });
  await harness.startConsole(["--stuck-after=1s"]);
  const api = async (path) => (await fetch(`${harness.url}api/${path}`)).json();
  const until = async (path, condition) => {
    while (!condition(await api(path))) await new Promise((done) => setTimeout(done, 100));
  };
  await measure("first sample", () => until("cluster", (it) => it.groups === Number(count)), 1);
  const isTimed = (list) => list.rows[0].lag_ms !== null;
  await measure("lag in time of all groups", () => until("groups?sort=time", isTimed), 1);
  const nextSample = async () => {
    const { at_ms } = (await api("cluster")).sample;
    await until("cluster", (it) => it.sample.at_ms !== at_ms);
  };
  await nextSample();
  await measure("from one sample to the next", nextSample, 3);
  for (const path of ["cluster", "topics?sort=-size", "groups?sort=-lag", "groups?filter=0077"]) {
    await measure(`/api/${path}`, () => api(path));
  }

  const page = await harness.open("/");
  for (const [path, text] of [
    ["topics", "topic-00001"],
    ["topic?topic=topic-00077", "2 records."],
    ["groups", "group-00001"],
  ]) {
    await measure(`loading /${path}`, () =>
      page.goto(harness.url + path).then(() => shows(page, text)),
    );
  }
  await click(page, "link", "Next");
  await shows(page, "Page 2 of");
  await screenshot(page, "many-groups");
  await measure("filtering the groups", async (run) => {
    await page.getByLabel("Filter groups").fill(`p-00${run}77`);
    await shows(page, `group-00${run}77`);
  });
  const status = readFileSync(`/proc/${harness.console.pid}/status`, "utf8");
  console.log(
    `the console's peak memory: ${Math.round(status.match(/VmHWM:\s+(\d+)/)[1] / 1024)} MiB`,
  );
} finally {
  await harness.close();
}
