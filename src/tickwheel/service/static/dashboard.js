// The dashboard polls the public API. Stored data is inserted into the page only as text nodes, never as HTML.

import { WINDOW_SECONDS, drawChart } from "./chart.js";

const INITIAL_ROW_LIMIT = 15;
const MAX_ROW_LIMIT = 2000;
const MAX_UPCOMING_LIMIT = 100; // the API's maximum
const MAX_CELL_LENGTH = 300;
const POLL_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 15000;
const TOAST_DURATION_MS = 5000;
const MIN_SAMPLE_INTERVAL_SECONDS = 0.5;
const DURATION_UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
const INVALID_TOKEN_MESSAGE = "That token was not accepted.";
const CANCEL_MESSAGES_BY_REASON = {
  running: "It is already running, and will not be retried.",
  dead: "Deleted.",
  not_found: "It no longer exists.",
};

const $ = (selector) => document.querySelector(selector);

const view = {
  topic: decodeURIComponent(location.hash.slice(1)),
  tab: "upcoming",
  rowLimit: INITIAL_ROW_LIMIT,
  selectedRecord: null,
};
const samplesByTopic = new Map(); // each value is [{timeSeconds, claims, lateness}], oldest first
let statsByTopic = new Map();
let latestLoadId = 0; // a call of loadTimers discards its result if a later call has started
let toastTimeoutId;

// API requests

// A JSON.parse reviver that keeps the source digits of an integer that a double would round.
const preserveLargeIntegers = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && JSON.rawJSON ? JSON.rawJSON(context.source) : value;

async function callApi(method, path, body) {
  const response = await fetch(`v1/${path}`, {
    method,
    headers: { Authorization: `Bearer ${sessionStorage.token}` },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  });
  const responseBody = JSON.parse(await response.text(), preserveLargeIntegers);
  if (response.status === 401) signOut(INVALID_TOKEN_MESSAGE);
  if (!response.ok) throw Object.assign(new Error(responseBody.detail), { status: response.status });
  return responseBody;
}

const buildTopicPath = (suffix, topic = view.topic) => `topics/${encodeURIComponent(topic)}/${suffix}`;
const buildTimerPath = (key, topic) => buildTopicPath(`timers/${encodeURIComponent(key)}`, topic);
const fetchTimerOrNull = (key) => callApi("GET", buildTimerPath(key)).catch(() => null);

// Formatting

const formatNumber = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

function formatDuration(seconds) {
  if (!seconds) return "0";
  const [unitSeconds, unitName] = DURATION_UNITS.find(([unitSeconds]) => seconds >= unitSeconds) ?? [0.001, "ms"];
  return `${formatNumber(seconds / unitSeconds)} ${unitName}`;
}

function formatRelativeTime(instant) {
  const seconds = Math.round((Date.parse(instant) - Date.now()) / 1000);
  if (seconds === 0) return "now";
  return seconds > 0 ? `in ${formatDuration(seconds)}` : `${formatDuration(-seconds)} ago`;
}

function formatSchedule(schedule) {
  if (!schedule) return "no";
  return schedule.cron ? `${schedule.cron} (${schedule.tz ?? "UTC"})` : `every ${formatDuration(schedule.every)}`;
}

// DOM helpers

function createElement(tagName, className, ...children) {
  const element = Object.assign(document.createElement(tagName), { className });
  element.append(...children);
  return element;
}

const createBadge = (state) => createElement("span", `badge ${state}`, state);

function showToast(text) {
  Object.assign($("#toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimeoutId);
  toastTimeoutId = setTimeout(() => ($("#toast").hidden = true), TOAST_DURATION_MS);
}

// Reuses the <tr> of each rowId and its unchanged cells, so that focus and text selection survive a refresh.
function updateTable(table, rows, onSelect) {
  const tableBody = table.tBodies[0];
  const elementsByRowId = new Map([...tableBody.rows].map((element) => [element.rowId, element]));
  rows.forEach(({ rowId, item, cells, isCurrent }, rowIndex) => {
    const element = elementsByRowId.get(rowId) ?? Object.assign(createElement("tr", ""), { rowId, tabIndex: 0 });
    cells.forEach((cell, columnIndex) => {
      const existingCell = element.cells[columnIndex];
      if (!existingCell) element.append(cell);
      else if (!existingCell.isEqualNode(cell)) existingCell.replaceWith(cell);
    });
    element.onclick = () => onSelect(item);
    element.onkeyup = (event) => event.key === "Enter" && onSelect(item);
    element.setAttribute("aria-current", Boolean(isCurrent));
    if (tableBody.rows[rowIndex] !== element) tableBody.insertBefore(element, tableBody.rows[rowIndex] ?? null);
  });
  while (tableBody.rows.length > rows.length) tableBody.lastChild.remove();
}

// Topics

// Differentiates the topic's cumulative counters. meanLatenessSeconds is null for an interval without claims.
function computeIntervals(topic) {
  const samples = samplesByTopic.get(topic) ?? [];
  return samples.slice(1).map((sample, index) => {
    const previous = samples[index];
    const claimCount = Math.max(sample.claims - previous.claims, 0);
    return {
      ageSeconds: samples.at(-1).timeSeconds - sample.timeSeconds,
      claimsPerSecond: claimCount / (sample.timeSeconds - previous.timeSeconds),
      meanLatenessSeconds: claimCount ? Math.max(sample.lateness - previous.lateness, 0) / claimCount : null,
    };
  });
}

function recordSamples() {
  const nowSeconds = performance.now() / 1000;
  for (const topic of samplesByTopic.keys()) {
    if (!statsByTopic.has(topic)) samplesByTopic.delete(topic);
  }
  for (const [topic, { claims, lateness }] of statsByTopic) {
    const samples = (samplesByTopic.get(topic) ?? []).filter((sample) => sample.timeSeconds > nowSeconds - WINDOW_SECONDS);
    if (!samples.length || nowSeconds - samples.at(-1).timeSeconds >= MIN_SAMPLE_INTERVAL_SECONDS) {
      samples.push({ timeSeconds: nowSeconds, claims, lateness });
    }
    samplesByTopic.set(topic, samples);
  }
}

function buildTopicRow([topic, stats]) {
  return {
    rowId: topic,
    item: topic,
    isCurrent: topic === view.topic,
    cells: [
      createElement("td", "", topic, stats.paused ? createBadge("paused") : ""),
      createElement("td", "", formatNumber(stats.pending)),
      createElement("td", stats.running ? "" : "muted", formatNumber(stats.running)),
      createElement("td", stats.dead ? "error" : "muted", formatNumber(stats.dead)),
      createElement("td", "", formatNumber(computeIntervals(topic).at(-1)?.claimsPerSecond ?? 0)),
      createElement("td", stats.overdue > 1 ? "warning" : "muted", stats.overdue ? formatDuration(stats.overdue) : "none"),
    ],
  };
}

function renderCharts() {
  const intervals = computeIntervals(view.topic);
  const ratePoints = intervals.map((interval) => [interval.ageSeconds, interval.claimsPerSecond]);
  const latenessPoints = intervals
    .filter((interval) => interval.meanLatenessSeconds !== null)
    .map((interval) => [interval.ageSeconds, interval.meanLatenessSeconds]);
  drawChart($("#rate"), ratePoints, 2, formatNumber);
  drawChart($("#lateness"), latenessPoints, 0.001, formatDuration);
  $("#rate-now").textContent = ratePoints.length ? formatNumber(ratePoints.at(-1)[1]) : "–";
  $("#lateness-now").textContent = latenessPoints.length ? formatDuration(latenessPoints.at(-1)[1]) : "–";
}

function renderTopics() {
  const filterText = $("#topic-filter").value.trim().toLowerCase();
  const rows = [...statsByTopic].filter(([topic]) => topic.toLowerCase().includes(filterText)).map(buildTopicRow);
  updateTable($("#topics"), rows, (topic) => updateView({ topic }));
  $("#empty").hidden = statsByTopic.size > 0;
  $("#overview").hidden = $("#topic").hidden = statsByTopic.size === 0;
  $("#topic-name").textContent = view.topic;
  $("#pause").textContent = statsByTopic.get(view.topic)?.paused ? "Resume" : "Pause";
  renderCharts();
}

async function loadTopics() {
  statsByTopic = new Map(Object.entries((await callApi("GET", "stats")).topics));
  recordSamples();
  if (!statsByTopic.has(view.topic)) view.topic = statsByTopic.keys().next().value ?? "";
  $("main").hidden = $("#sign-out").hidden = false;
  $("#sign-in").hidden = true;
  renderTopics();
}

// Timers

// Fetches the timers of view.tab or, if keyPrefix is not empty, those that match it. Stops once isStale() is true.
async function fetchTimers(keyPrefix, isStale) {
  if (!keyPrefix && view.tab === "upcoming") {
    const { timers } = await callApi("GET", buildTopicPath(`upcoming?limit=${Math.min(view.rowLimit, MAX_UPCOMING_LIMIT)}`));
    return { records: timers, hasMore: timers.length === view.rowLimit && view.rowLimit < MAX_UPCOMING_LIMIT };
  }
  const query = { ...(keyPrefix ? { prefix: keyPrefix } : { state: view.tab }), limit: view.rowLimit };
  const records = [];
  let cursor = "";
  // A page may be empty, so the number of requests is bounded too.
  for (let pageCount = 0; pageCount < view.rowLimit; pageCount++) {
    if (cursor === null || records.length >= view.rowLimit || isStale()) break;
    const page = await callApi("GET", buildTopicPath(`timers?${new URLSearchParams({ ...query, cursor })}`));
    records.push(...page.timers);
    cursor = page.cursor;
  }
  const hasMore = cursor !== null;
  // On Redis a prefix search is an unordered scan, which may not have reached the exact key yet.
  const exactMatch = keyPrefix && hasMore && (await fetchTimerOrNull(keyPrefix));
  return { records: exactMatch ? [exactMatch, ...records] : records, hasMore };
}

async function loadTimers() {
  if (!view.topic) return;
  const keyPrefix = $("#search").value.trim();
  const loadId = ++latestLoadId;
  const isStale = () => loadId !== latestLoadId;
  const { records, hasMore } = await fetchTimers(keyPrefix, isStale);
  if (isStale()) return;

  const showsErrors = !keyPrefix && view.tab === "dead";
  // Removes duplicates. A dead letter and a live timer may have the same key, and both are shown.
  const recordsByRowId = new Map(records.map((record) => [`${record.state === "dead"} ${record.key}`, record]));
  const rows = [...recordsByRowId].map(([rowId, record]) => {
    const lastColumnText = showsErrors ? (record.error ?? "") : JSON.stringify(record.payload);
    const cells = [
      createElement("td", "", record.key),
      createElement("td", "", createBadge(record.state)),
      createElement("td", "", formatRelativeTime(record.due)),
      createElement("td", "muted", lastColumnText.slice(0, MAX_CELL_LENGTH)),
    ];
    return { rowId, item: record, cells };
  });
  updateTable($("#timers"), rows, openDetails);
  for (const button of $("#tabs").children) {
    button.setAttribute("aria-pressed", !keyPrefix && button.dataset.tab === view.tab);
  }
  $("#last-column").textContent = showsErrors ? "Error" : "Payload";
  $("#no-timers").hidden = rows.length > 0 || hasMore;
  $("#more").hidden = !hasMore;
  $("#replay-all").hidden = !showsErrors || rows.length === 0;
}

function updateView(changes) {
  Object.assign(view, { rowLimit: INITIAL_ROW_LIMIT }, changes);
  history.replaceState(null, "", `#${view.topic}`);
  renderTopics();
  loadTimers().catch((error) => showToast(error.message));
}

async function openDetails(record) {
  view.selectedRecord = record;
  const fields = {
    State: createBadge(record.state),
    Due: `${record.due} (${formatRelativeTime(record.due)})`,
    Repeats: formatSchedule(record.schedule),
    Attempts: formatNumber(record.attempt),
    ...(record.error && { Error: createElement("pre", "error", record.error) }),
    Payload: createElement("pre", "", JSON.stringify(record.payload, null, 2)),
  };
  // If a live timer has the dead letter's key, cancel would delete the live timer, and replay would do nothing.
  const isDead = record.state === "dead";
  const isShadowed = isDead && (await fetchTimerOrNull(record.key))?.state !== "dead";
  if (isShadowed) fields.Note = "A live timer has this key now.";
  $("#details-key").textContent = record.key;
  $("#details dl").replaceChildren(
    ...Object.entries(fields).flatMap(([label, value]) => [createElement("dt", "", label), createElement("dd", "", value)]),
  );
  $("#replay").hidden = !isDead || isShadowed;
  Object.assign($("#cancel"), { hidden: isShadowed, textContent: isDead ? "Delete dead letter" : "Cancel timer" });
  $("#details").showModal();
}

// Actions

// On a click, runs action() and shows the message that it resolves to, or its error.
function bindAction(selector, action) {
  $(selector).onclick = async () => {
    $("#details").close();
    showToast(await action().catch((error) => error.message));
    await refreshDashboard();
  };
}

async function replayDeadLetters(topic, body) {
  const { count } = await callApi("POST", buildTopicPath("replay", topic), body);
  return `Replayed ${formatNumber(count)}.`;
}

bindAction("#replay", () => replayDeadLetters(view.selectedRecord.topic, { key: view.selectedRecord.key }));
bindAction("#replay-all", () => replayDeadLetters(view.topic));
bindAction("#cancel", async () => {
  const { reason } = await callApi("DELETE", buildTimerPath(view.selectedRecord.key, view.selectedRecord.topic));
  return CANCEL_MESSAGES_BY_REASON[reason] ?? "Cancelled.";
});
bindAction("#pause", async () => {
  const { paused } = await callApi("POST", buildTopicPath(statsByTopic.get(view.topic)?.paused ? "resume" : "pause"));
  return paused ? "Paused." : "Resumed.";
});
$("#close").onclick = () => $("#details").close();
$("#more").onclick = () => updateView({ rowLimit: Math.min(view.rowLimit * 3, MAX_ROW_LIMIT) });
$("#search").oninput = () => updateView({});
$("#topic-filter").oninput = window.onresize = renderTopics;
for (const button of $("#tabs").children) {
  button.onclick = () => {
    $("#search").value = "";
    updateView({ tab: button.dataset.tab });
  };
}

// Authentication and polling

function signOut(errorMessage) {
  sessionStorage.removeItem("token");
  $("#details").close();
  $("main").hidden = $("#sign-out").hidden = $("#status").hidden = true;
  $("#sign-in").hidden = false;
  $("#sign-in-error").textContent = errorMessage;
  $("#token").focus();
}

async function refreshDashboard({ includeTimers = true } = {}) {
  if (!sessionStorage.token) return;
  let statusBadge = { className: "badge live", textContent: "live" };
  try {
    await loadTopics();
    if (includeTimers) await loadTimers();
  } catch (error) {
    statusBadge = { className: "badge error", textContent: error.status === 503 ? "store unavailable" : "no connection" };
  }
  Object.assign($("#status"), statusBadge, { hidden: !sessionStorage.token });
}

$("#sign-out").onclick = () => signOut("");
$("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = $("#token").value.trim();
  $("#token").value = "";
  if (/^[!-~]+$/.test(sessionStorage.token)) refreshDashboard();
  else signOut(INVALID_TOKEN_MESSAGE);
};

if (!sessionStorage.token) signOut("");
for (;;) {
  // Search results are not polled, because a search may scan the whole topic.
  if (!document.hidden) await refreshDashboard({ includeTimers: !$("#search").value.trim() });
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
}
