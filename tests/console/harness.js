// A broker, a console and a browser for one file of tests.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { createRequire } from "node:module";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";

// Only `require` looks in NODE_PATH.
const { chromium } = createRequire(import.meta.url)("playwright-core");
const { CHROMIUM, HAYASE_BINARY, SCREENSHOTS } = process.env;
/** Only a failing test waits this long. */
const DEADLINE_MS = 60_000;
export const PHONE = { viewport: { width: 375, height: 740 }, isMobile: true, hasTouch: true };
export const QUICK = ["--refresh=200ms", "--stuck-after=1s"];

async function freeAddress() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await once(server.close(), "close");
  return `127.0.0.1:${port}`;
}

/** @param {import("node:child_process").ChildProcess} child */
export async function stop(child, signal = "SIGKILL") {
  if (child.exitCode !== null || child.signalCode !== null) return;
  child.kill(signal);
  await once(child, "exit");
}

export class Harness {
  children = [];
  /** Uncaught errors, policy violations and requests to other sites, from every page. */
  faults = [];
  folder = mkdtempSync(join(tmpdir(), "hayase-console-"));

  /** @param {string[]} settings The broker's, as KEY=VALUE. */
  static async start(settings = []) {
    const harness = new Harness();
    harness.settings = ["group.initial.rebalance.delay.ms=0", ...settings];
    [harness.bootstrap, harness.metrics] = [await freeAddress(), await freeAddress()];
    const args = ["--disable-gpu", "--disable-quic"];
    harness.browser = await chromium.launch({ executablePath: CHROMIUM, args });
    await harness.startBroker();
    return harness;
  }

  /** @param {string[]} args */
  spawn(args) {
    const child = spawn(HAYASE_BINARY, args, { stdio: ["pipe", "pipe", "ignore"] });
    this.children.push(child);
    return child;
  }

  /** Starts a command, and waits for the first line that it prints. */
  async launch(args) {
    const child = this.spawn(args);
    for await (const line of createInterface(child.stdout)) return { child, line };
    throw new Error(`hayase ${args.join(" ")} ended at once`);
  }

  async startBroker() {
    const where = ["--data-dir", join(this.folder, "data"), "--listen", this.bootstrap];
    const settings = this.settings.map((setting) => `--set=${setting}`);
    this.broker = (
      await this.launch(["serve", ...where, "--http", this.metrics, ...settings])
    ).child;
  }

  /** @param {string[]} flags */
  async startConsole(flags = QUICK) {
    const args = ["console", "-b", this.bootstrap, "--listen=0", "--metrics", this.metrics];
    const { child, line } = await this.launch([...args, ...flags]);
    [this.console, this.url] = [child, line.split(" ").at(-1)];
  }

  /**
   * Runs a client command, and returns what it printed.
   * @param {string | string[]} args
   * @param {string | Buffer} [input]
   */
  hayase(args, input = "") {
    const words = [...(Array.isArray(args) ? args : args.split(" ")), "-b", this.bootstrap];
    const options = { input, encoding: "utf8", stdio: "pipe", timeout: DEADLINE_MS };
    return execFileSync(HAYASE_BINARY, words, options);
  }

  async open(path, options = {}) {
    const defaults = { viewport: { width: 1180, height: 800 }, ignoreHTTPSErrors: true };
    const page = await this.browser.newPage({ ...defaults, ...options });
    page.setDefaultTimeout(DEADLINE_MS);
    page.on("pageerror", (error) => this.faults.push(error.message));
    page.on("dialog", (dialog) => this.faults.push(`a script ran: ${dialog.message()}`));
    page.on("console", (it) => /Content.Security/i.test(it.text()) && this.faults.push(it.text()));
    const { url } = this;
    page.on("request", (it) => it.url().startsWith(url) || this.faults.push(it.url()));
    await page.goto(new URL(path, url).href);
    return page;
  }

  async close() {
    await this.browser.close();
    await Promise.all(this.children.map((child) => stop(child)));
    rmSync(this.folder, { recursive: true });
    assert.deepEqual(this.faults, []);
  }
}

export function screenshot(page, name) {
  return page.screenshot({ path: join(SCREENSHOTS, `${name}.png`) });
}

/** Waits until `text` is on the page. */
export function shows(page, text) {
  return page.getByText(text).filter({ visible: true }).first().waitFor();
}

export function click(page, role, name) {
  return page.getByRole(role, { name, exact: true }).first().click();
}

/** Presses Tab until the control with this text or label has the focus, which must be visible. */
export async function tabTo(page, name) {
  for (let presses = 0; presses < 60; presses++) {
    await page.keyboard.press("Tab");
    const [text, outline] = await page.evaluate(() => {
      const element = document.activeElement;
      return [(element.labels?.[0] ?? element).textContent, getComputedStyle(element).outlineStyle];
    });
    if (text === name) return assert.equal(outline, "solid");
  }
  assert.fail(`Tab never reaches ${name}`);
}

/** Nothing may be wider than the screen, nor hidden in a table that scrolls sideways. */
export async function assertFits(page) {
  const { width } = page.viewportSize();
  const overflowing = await page.evaluate((screenWidth) => {
    const tables = [...document.querySelectorAll(".scroll, dialog")];
    const wide = tables.filter((it) => it.scrollWidth > it.clientWidth).map((it) => it.textContent);
    return document.documentElement.scrollWidth > screenWidth ? ["the page"] : wide;
  }, width);
  assert.deepEqual(overflowing, [], page.url());
}

/** A topic whose record 42 is broken, and a group that has got no further. */
export function stickGroup(harness, topic, group) {
  const order = (id) => `c-${id % 7}|{"order":${id},"item":"tea","cents":${id * 35}}`;
  const lines = Array.from({ length: 100 }, (_, id) => order(id));
  lines[42] = 'c-0|{"order":42,"item":"tea","cents":NaN}';
  harness.hayase(`topic create ${topic} --partitions 3`);
  harness.hayase(`produce ${topic} -p 1 -K | -H source=web`, lines.join("\n"));
  harness.hayase(`consume ${topic} --group ${group} --from start -n 42`);
}
