// Records and names are shown faithfully, as text, and whatever their size.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, before, test } from "node:test";
import { assertFits, click, Harness, PHONE, screenshot, shows, stickGroup } from "./harness.js";

const MARKUP = `<img src=x onerror=alert(1)><script>alert(2)</script>"'&amp;`;

let harness;
before(async () => {
  harness = await Harness.start();
  await harness.startConsole();
});
after(() => harness.close());

function fill(topic, lines, flags = []) {
  harness.hayase(`topic create ${topic}`);
  harness.hayase(["produce", topic, ...flags], lines);
}

test("JSON keeps its digits, its order and its duplicate keys", async () => {
  const members = [
    '"id": 9223372036854775807',
    '"2": 1.10',
    '"1": 1e400',
    '"id": "a\\"},\\u00e9"',
    '"none": []',
  ];
  fill("numbers", `{${members.join(",")}}`);
  const page = await harness.open("/topic?topic=numbers");
  await page.locator("summary").click();
  assert.equal(await page.locator("pre").textContent(), `{\n  ${members.join(",\n  ")}\n}`);
  await screenshot(page, "json");
  await page.close();
});

test("markup and control characters in records and names stay text", async () => {
  fill("hostile", `${MARKUP}\u202e\u001b`, ["-k", MARKUP, "-H", `<b>=${MARKUP}`]);
  const page = await harness.open("/topic?topic=hostile", PHONE);
  await page.locator("summary").click();
  await page.locator("pre").first().waitFor();
  assert.deepEqual(await page.locator("pre").allTextContents(), [
    MARKUP,
    `${MARKUP}\\u{202e}\\u{1b}`,
  ]);
  assert.deepEqual(await page.locator(".headers > *").allTextContents(), ["<b>", MARKUP]);
  assert.equal(await page.locator("main :is(img, script, b)").count(), 0);
  for (const group of [MARKUP, "..", "a&topic=b#c%2F+ d", "javascript:alert(3)", "g".repeat(300)]) {
    harness.hayase(["consume", "hostile", "--group", group, "--from=start", "-n1"]);
    await click(page, "link", "Groups");
    await click(page, "link", group);
    await page.getByRole("link", { name: "hostile" }).waitFor();
    assert.equal(await page.locator("h1").textContent(), group);
    assert.equal(await page.locator("main :is(img, script)").count(), 0);
    await assertFits(page);
  }
  await page.close();
});

test("huge, deep and binary values are cut, and can be downloaded", async () => {
  const huge = JSON.stringify(Array.from({ length: 120_000 }, (_, index) => index));
  const deep = "[".repeat(30_000) + "]".repeat(30_000);
  fill("large", Buffer.concat([Buffer.from(`${huge}\n${deep}\n`), Buffer.from([0, 255, 65])]));
  const page = await harness.open("/topic?topic=large&mode=oldest");
  await shows(page, "3 records.");
  for (const summary of await page.locator("summary").all()) await summary.click();
  await shows(page, "JSON, 58.6 KiB");
  await shows(page, /^0000 {2}00 ff 41 +\.\.A$/);
  assert.ok((await page.locator("main").textContent()).length < 2_500_000);
  const download = page.waitForEvent("download");
  await click(page, "link", "Download the value");
  assert.ok(readFileSync(await (await download).path(), "utf8") === huge);
  await page.close();
});

test("a search and its pages are in the address, and a tail shows new records", async () => {
  stickGroup(harness, "orders", "billing");
  const page = await harness.open("/topic?topic=orders");
  await shows(page, "50 records.");
  await screenshot(page, "records");
  await click(page, "button", "Show older records");
  await shows(page, "100 records.");
  await page.getByLabel("Search").fill("nan");
  await page.keyboard.press("Enter");
  await shows(page, "1 record found in 100 read.");
  await page.reload();
  await shows(page, "1 record found in 100 read.");
  await page.getByLabel("Show").selectOption("tail");
  await click(page, "button", "Read");
  await shows(page, "Live: 0 new records.");
  harness.hayase("produce orders", "apple\nbanana\n");
  await shows(page, "Live: 2 new records.");
  assert.match(await page.locator("summary").textContent(), /banana/);
  await click(page, "button", "Stop");
  await shows(page, "The tail is stopped.");
  await page.goBack();
  await shows(page, "2 records found in 102 read.");
});
