// Finding a stuck consumer and the record that stops it, and moving the group past that record.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import {
  assertFits,
  click,
  Harness,
  PHONE,
  screenshot,
  shows,
  stickGroup,
  stop,
  tabTo,
} from "./harness.js";

let harness;
before(async () => {
  harness = await Harness.start();
  await harness.startConsole();
});
after(() => harness.close());

function assertResumesAfterTheRecord(topic, group) {
  assert.match(harness.hayase(`consume ${topic} --group ${group} -n 1`), /"order":43,/);
}

test("with the mouse, once the group's members are stopped", async () => {
  stickGroup(harness, "orders", "billing");
  harness.hayase("topic create idle");
  const member = harness.spawn(["consume", "idle", "--group=billing", "-b", harness.bootstrap]);
  const page = await harness.open("/");
  await shows(page, "1 stuck");
  await shows(page, "Stable");
  await screenshot(page, "cluster");
  await click(page, "link", "billing");
  await shows(page, "orders-1 is stuck at offset 42.");
  await screenshot(page, "group");
  await click(page, "link", "Show the record");
  await shows(page, '"cents":NaN');
  await shows(page, "looks like JSON, but is not valid");
  await screenshot(page, "record");
  await click(page, "button", "Skip this record");
  await shows(page, "1 active member");
  assert.equal(await page.getByRole("button", { name: "Skip the record" }).count(), 0);
  await stop(member, "SIGINT");
  await click(page, "button", "Check again");
  await page.getByRole("button", { name: "Skip the record" }).waitFor();
  await shows(page, "skips 1 record");
  await screenshot(page, "skip");
  await click(page, "button", "Skip the record");
  await page.getByRole("link", { name: "43", exact: true }).waitFor();
  assertResumesAfterTheRecord("orders", "billing");
  await page.close();
});

test("with the keyboard alone", async () => {
  stickGroup(harness, "refunds", "audit");
  const page = await harness.open("/");
  const press = async (name) => {
    await shows(page, name);
    await tabTo(page, name);
    await page.keyboard.press("Enter");
  };
  await press("Groups");
  await page.keyboard.press("/");
  await page.keyboard.type("aud");
  await page.getByRole("link", { name: "billing" }).waitFor({ state: "detached" });
  assert.match(page.url(), /\/groups\?filter=aud$/);
  await shows(page, "1 stuck");
  await tabTo(page, "audit");
  // The focus must outlast a refresh.
  for (const _ of [1, 2]) await page.waitForResponse(/api\/groups/);
  await page.keyboard.press("Enter");
  await press("Show the record");
  await press("Skip this record");
  await shows(page, "skips 1 record");
  await page.keyboard.press("Escape");
  assert.equal(await page.evaluate(() => document.activeElement.textContent), "Skip this record");
  await page.keyboard.press("Enter");
  await shows(page, "skips 1 record");
  await press("Skip the record");
  await shows(page, "Moved audit");
  assertResumesAfterTheRecord("refunds", "audit");
  await page.close();
});

test("on a phone, where every page fits the screen", async () => {
  stickGroup(harness, "shipments", "warehouse");
  const page = await harness.open("/", { ...PHONE, colorScheme: "dark" });
  const check = async (name, text) => {
    await shows(page, text);
    await screenshot(page, `phone-${name}`);
    await assertFits(page);
  };
  for (const [name, path, text] of [
    ["cluster", "/", "warehouse"],
    ["topics", "/topics", "shipments"],
    ["records", "/topic?topic=shipments", "50 records."],
    ["partitions", "/topic?topic=shipments&tab=partitions", "Leader"],
    ["settings", "/topic?topic=shipments&tab=settings", "retention.ms"],
    ["groups", "/groups", "warehouse"],
    ["group", "/group?group=warehouse", "is stuck"],
  ]) {
    await page.goto(new URL(path, harness.url).href);
    await check(name, text);
  }
  await click(page, "link", "Show the record");
  await check("record", "NaN");
  await click(page, "button", "Skip this record");
  await check("skip", "skips 1 record");
  await click(page, "button", "Skip the record");
  await shows(page, "Moved warehouse");
  assertResumesAfterTheRecord("shipments", "warehouse");
});
