// A cluster or a console that is out of reach, and logging in.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { test } from "node:test";
import { click, Harness, QUICK, screenshot, shows, stop } from "./harness.js";

test("an outage is shown over the last sample, and ends by itself", async (context) => {
  const harness = await Harness.start();
  context.after(() => harness.close());
  harness.hayase("topic create orders");
  await harness.startConsole();
  const page = await harness.open("/");
  await shows(page, "Healthy");
  const endOutage = async (end) => {
    await shows(page, "The cluster is out of reach.");
    await screenshot(page, "outage");
    assert.equal(await page.getByText("Healthy").count(), 0);
    await end();
    await shows(page, "Healthy");
    assert.equal(await page.locator("#connection").textContent(), "");
  };
  harness.broker.kill("SIGSTOP");
  await endOutage(() => harness.broker.kill("SIGCONT"));
  await stop(harness.broker);
  await endOutage(() => harness.startBroker());
  await stop(harness.console);
  await shows(page, "The console is out of reach.");
  assert.equal(await page.getByText("Healthy").count(), 0);
});

test("a login over TLS leads to the page that was asked for", async (context) => {
  const harness = await Harness.start([
    "listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT",
    "bootstrap.user=ann:her long password",
  ]);
  context.after(() => harness.close());
  const [certificate, key] = ["tls.crt", "tls.key"].map((name) => join(harness.folder, name));
  const request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost".split(" ");
  execFileSync("openssl", [...request, "-out", certificate, "-keyout", key], { stdio: "ignore" });
  const tls = ["--tls-cert", certificate, "--tls-key", key];
  await harness.startConsole([...QUICK, ...tls, "--login=SCRAM-SHA-512"]);
  const page = await harness.open("/groups");
  await page.getByLabel("User").fill("ann");
  await page.getByLabel("Password").fill("a guess");
  await page.keyboard.press("Enter");
  await page.locator("main").getByRole("alert").waitFor();
  await screenshot(page, "login");
  await page.getByLabel("Password").fill("her long password");
  await page.keyboard.press("Enter");
  await shows(page, "No groups.");
  assert.equal(await page.evaluate(() => document.cookie), "");
  await click(page, "button", "Log out");
  await shows(page, "Use a Kafka user");
});
