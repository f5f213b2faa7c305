// Draws the charts with Plotly. The server puts their numbers, and where they lead, in data-chart.
"use strict";

function colour(name) {
  // A variable may hold light-dark(), which only an element's own style resolves.
  const probe = document.getElementById("theme");
  probe.style.caretColor = `var(--${name})`;
  return getComputedStyle(probe).caretColor;
}

const faded = (name, alpha) => colour(name).replace("rgb(", "rgba(").replace(")", `, ${alpha})`);

// Plotly reads a few tags, entities and %{templates} in any text that it is given.
const plain = (text) => text.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const tip = (lines) => lines.map(plain).join("<br>");

function layout(xaxis, yaxis, rest) {
  const axis = { fixedrange: true, zeroline: false, automargin: true, ticklabelstandoff: 8 };
  const family = getComputedStyle(document.body).fontFamily;
  return {
    margin: { l: 8, r: 14, t: 12, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family, size: 12, color: colour("muted") },
    hoverlabel: {
      bgcolor: colour("card"),
      bordercolor: colour("line-strong"),
      font: { family, size: 12, color: colour("text") },
      align: "left",
      namelength: -1,
    },
    showlegend: false,
    dragmode: false,
    xaxis: { ...axis, showgrid: false, showspikes: false, tickangle: 0, ticklabeloverflow: "hide past div", ...xaxis },
    yaxis: { ...axis, gridcolor: colour("line"), tickformatstops: DOLLARS, nticks: 6, ...yaxis },
    ...rest,
  };
}

function rule(y, text, name) {
  return {
    type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y,
    line: { color: colour(name), width: 1, dash: "4px,4px" },
    label: { text, textposition: "start", yanchor: "bottom", font: { size: 11, color: colour(name) } },
  };
}

const DATES = [
  { dtickrange: [null, 86399999], value: "%H:%M" },
  { dtickrange: [86400000, null], value: "%b %-d" },
];

const DOLLARS = [
  { dtickrange: [null, 0.009], value: "$,~f" },
  { dtickrange: [0.009, 0.9], value: "$,.2f" },
  { dtickrange: [0.9, null], value: "$,d" },
];

const CHARTS = {
  spend(chart, ticks) {
    const traces = chart.series.map((series) => ({
      type: "bar",
      name: plain(series.name),
      x: chart.x,
      y: series.usd,
      customdata: series.text,
      marker: { color: colour(series.colour), line: { color: colour("card"), width: chart.x.length > 20 ? 0 : 1 } },
      hovertemplate: "%{customdata}",
    }));
    const daily = chart.unit === "day";
    const every = Math.ceil(chart.x.length / ticks);
    const xaxis = {
      type: "date",
      tickvals: chart.x.filter((_, place) => (chart.x.length - 1 - place) % every === 0),
      tickformat: daily ? "%b %-d" : "%H:%M",
      hoverformat: daily ? "%a, %b %-d" : "%a %H:%M",
    };
    const rest = { barmode: "stack", bargap: 0.3, barcornerradius: 3, hovermode: "x unified" };
    return [traces, layout(xaxis, { rangemode: "tozero" }, rest)];
  },

  runs(chart, ticks) {
    const traces = ["good", "warn", "bad", "live"].map((tone) => {
      const points = chart.points.filter((point) => point.tone === tone);
      const usual = tone === "good";
      return {
        type: "scatter",
        mode: "markers",
        cliponaxis: false,
        x: points.map((point) => point.x),
        y: points.map((point) => point.usd),
        customdata: points.map((point) => point.id),
        hovertext: points.map((point) => tip(point.lines)),
        hoverinfo: "text",
        marker: usual
          ? { color: faded("accent", chart.points.length > 50 ? 0.55 : 0.9), size: chart.points.length > 50 ? 6 : 9 }
          : { color: colour(tone), size: 9, symbol: tone === "bad" ? "diamond" : "circle", line: { color: colour("card"), width: 1 } },
      };
    });
    // Costs of runs differ by factors, so the scale is logarithmic, with ticks at round amounts.
    const powers = chart.points.map((point) => Math.log10(point.usd));
    const range = [Math.min(...powers) - 0.3, Math.max(...powers) + 0.3];
    const steps = range[1] - range[0] > 3.5 ? [1] : range[1] - range[0] > 1.5 ? [1, 3] : [1, 2, 5];
    const tickvals = Array.from({ length: 19 }, (_, power) => steps.map((step) => Number(`${step}e${power - 9}`))).flat();
    const ticktext = tickvals.map((usd) => "$" + usd.toLocaleString("en", { minimumFractionDigits: usd < 1 ? 2 : 0, maximumFractionDigits: 9 }));
    const { p50, p99 } = chart.marks;
    const shapes = [];
    if (chart.points.length >= 20 && p50) shapes.push(rule(p50, "p50", "muted"));
    if (chart.points.length >= 20 && p99 > p50 * 1.5) shapes.push(rule(p99, "p99", "muted"));
    const xaxis = { type: "date", range: chart.range, nticks: ticks, tickformatstops: DATES };
    return [traces, layout(xaxis, { type: "log", range, tickvals, ticktext, tickformatstops: [] }, { shapes, hovermode: "closest" })];
  },

  curve({ points, limit }, ticks) {
    const x = points.map((point) => point.x);
    const total = points.at(-1).usd;
    const traces = [
      { type: "bar", x, y: points.map((point) => point.own), hoverinfo: "skip", marker: { color: faded("series-none", 0.6) } },
      {
        type: "scatter",
        mode: points.length > 80 ? "lines" : "lines+markers",
        x,
        y: points.map((point) => point.usd),
        fill: "tozeroy",
        fillcolor: faded("accent", 0.08),
        cliponaxis: false,
        line: { color: colour("accent"), width: 2 },
        marker: { size: 8, color: points.map((point) => colour(point.tone)), line: { color: colour("card"), width: 1.5 } },
        hovertext: points.map((point) => tip(point.lines)),
        hoverinfo: "text",
      },
    ];
    // A limit far above the spend would flatten the curve.
    const shown = limit && limit.usd <= total * 4;
    const top = Math.max(total, shown ? limit.usd : 0) * 1.12 || 1;
    const xaxis = { dtick: Math.ceil(x.at(-1) / ticks / 2), tickformat: ",d", title: { text: "call", standoff: 6, font: { size: 12 } } };
    const rest = { shapes: shown ? [rule(limit.usd, limit.text, "bad")] : [], bargap: 0.6, barcornerradius: 2, hovermode: "x" };
    return [traces, layout(xaxis, { range: [0, top] }, rest)];
  },
};

// The address behind a click, by kind of chart.
const LINKS = {
  spend(chart, { points: [point], event }) {
    // Plotly names the whole stack, so the height of the click says which part of it is meant.
    const { yaxis, pointIndex: place } = point;
    let usd = yaxis.p2d(event.clientY - event.target.getBoundingClientRect().top);
    const hit = chart.series.find((series) => series.usd[place] && (usd -= series.usd[place]) <= 0);
    return (hit ?? chart).links[place];
  },
  runs: (chart, { points: [point] }) => `/runs/${point.customdata}`,
  curve: (chart, { points: [point] }) => `#call-${chart.points[point.pointIndex].id}`,
};

function draw(element) {
  if (!element.clientWidth) return;
  const read = () => JSON.parse(element.dataset.chart);
  const chart = read();
  const [traces, look] = CHARTS[chart.kind](chart, Math.max(3, Math.floor(element.clientWidth / 95)));
  const isNew = !element.data;
  Plotly.react(element, traces, { ...look, width: element.clientWidth, height: element.clientHeight }, { displayModeBar: false });
  if (isNew) {
    element.on("plotly_click", (click) => location.assign(LINKS[chart.kind](read(), click)));
    element.on("plotly_hover", () => element.classList.add("pointing"));
    element.on("plotly_unhover", () => element.classList.remove("pointing"));
  }
}

const drawn = new Set();
const sizes = new ResizeObserver((entries) => entries.forEach((entry) => draw(entry.target)));

// Draws the charts that are new on the page, and lets go of those that have left it.
function trackCharts() {
  for (const chart of drawn) {
    if (chart.isConnected) continue;
    drawn.delete(chart);
    sizes.unobserve(chart);
    Plotly.purge(chart);
  }
  for (const chart of document.querySelectorAll("[data-chart]")) {
    if (!drawn.has(chart)) sizes.observe(chart);
    drawn.add(chart);
  }
}

const redraw = () => drawn.forEach(draw);
