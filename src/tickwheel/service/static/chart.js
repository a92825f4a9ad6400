// An SVG line chart of the last WINDOW_SECONDS.

export const WINDOW_SECONDS = 120;
const MARGIN_PX = { left: 54, right: 2, top: 10, bottom: 20 };
const TIME_LABELS = [
  { ageSeconds: WINDOW_SECONDS, text: "2 min ago", anchor: "start" },
  { ageSeconds: WINDOW_SECONDS / 2, text: "1 min", anchor: "middle" },
  { ageSeconds: 0, text: "now", anchor: "end" },
];

function createSvgElement(tagName, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tagName);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// Rounds up to 1, 2, 4, 6 or 10 times a power of ten.
function roundUpAxisLimit(value) {
  const powerOfTen = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 10].find((factor) => factor * powerOfTen >= value) * powerOfTen;
}

// Each point is [ageSeconds, value]. The y axis runs from 0 to at least minAxisLimit.
export function drawChart(svg, points, minAxisLimit, formatValue) {
  const { width, height } = svg.getBoundingClientRect();
  const axisLimit = roundUpAxisLimit(Math.max(minAxisLimit, ...points.map(([, value]) => value)));
  const plotRight = width - MARGIN_PX.right;
  const plotBottom = height - MARGIN_PX.bottom;
  const toX = (ageSeconds) => plotRight - ((plotRight - MARGIN_PX.left) * ageSeconds) / WINDOW_SECONDS;
  const toY = (value) => plotBottom - ((plotBottom - MARGIN_PX.top) * value) / axisLimit;

  const elements = [0, axisLimit / 2, axisLimit].flatMap((value) => [
    createSvgElement("line", { x1: MARGIN_PX.left, x2: width, y1: toY(value), y2: toY(value) }),
    createSvgElement("text", { x: MARGIN_PX.left - 6, y: toY(value) + 4, "text-anchor": "end" }, formatValue(value)),
  ]);
  for (const { ageSeconds, text, anchor } of TIME_LABELS) {
    elements.push(createSvgElement("text", { x: toX(ageSeconds), y: height - 3, "text-anchor": anchor }, text));
  }
  if (points.length) {
    const polyline = points.map(([ageSeconds, value]) => `${toX(ageSeconds)},${toY(value)}`).join(" L");
    elements.push(
      createSvgElement("path", { class: "area", d: `M${toX(points[0][0])},${toY(0)} L${polyline} V${toY(0)}` }),
      // The zero-length segment h0 makes a single point visible as a dot.
      createSvgElement("path", { class: "trace", d: `M${polyline} h0` }),
    );
  }
  svg.replaceChildren(...elements);
}
