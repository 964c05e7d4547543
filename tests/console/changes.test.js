// The forms that change a cluster, and the console without them.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { click, Harness, QUICK, screenshot, shows } from "./harness.js";

let harness;
before(async () => {
  harness = await Harness.start();
  await harness.startConsole();
});
after(() => harness.close());

async function confirm(page, effect, title) {
  await click(page, "button", "Preview");
  await shows(page, effect);
  await screenshot(page, title.toLowerCase().replaceAll(" ", "-"));
  await click(page, "button", title);
}

test("each change shows its effect before it is made", async () => {
  const page = await harness.open("/topics");
  await click(page, "button", "Create a topic");
  await page.getByLabel("Name").first().fill("no spaces");
  await click(page, "button", "Preview");
  await shows(page, "invalid topic");
  await page.getByLabel("Name").first().fill("orders");
  await click(page, "button", "Preview");
  await shows(page, "will have 1 partition,");
  // An edit takes the preview away again.
  await page.getByLabel("Partitions").fill("2");
  await confirm(page, "will have 2 partitions,", "Create the topic");

  await click(page, "button", "Produce a record");
  await page.getByLabel("Partition", { exact: true }).last().fill("1");
  await page.getByLabel("Value", { exact: true }).fill("green tea");
  await confirm(page, "goes to partition 1 of orders", "Produce the record");
  await shows(page, "1 record.");
  assert.equal(harness.hayase("consume orders --group billing --from start -n 1"), "green tea\n");

  await click(page, "link", "Settings");
  await click(page, "button", "Change retention.ms");
  await page.getByRole("textbox").fill("1d");
  await confirm(page, "86400000 (1d)", "Change the setting");
  await shows(page, "set on the topic");
  await screenshot(page, "settings");
  assert.match(harness.hayase("topic describe orders"), /86400000/);

  await page.getByLabel("Views").getByRole("link", { name: "Groups" }).click();
  await click(page, "link", "billing");
  await click(page, "button", "Reset offsets");
  await confirm(page, "reads 1 record again", "Reset the offsets");
  await shows(page, "Moved billing");
  assert.equal(harness.hayase("consume orders --group billing -n 1"), "green tea\n");
  await page.close();
});

test("a read-only console offers no change", async () => {
  harness.hayase("topic create kept");
  harness.hayase("produce kept", "tea");
  harness.hayase("consume kept --group reader --from start -n 1");
  await harness.startConsole([...QUICK, "--read-only"]);
  for (const [path, text] of [
    ["/topics", "kept"],
    ["/topic?topic=kept&tab=settings", "retention.ms"],
    ["/group?group=reader", "Committed"],
    ["/record?topic=kept&partition=0&offset=0&group=reader", "Download the value"],
  ]) {
    const page = await harness.open(path);
    await shows(page, text);
    assert.deepEqual(await page.getByRole("button").allTextContents(), []);
    await page.close();
  }
});
