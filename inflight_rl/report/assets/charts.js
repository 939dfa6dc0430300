// The only file that calls plotly. Titles and legends are ordinary elements; hover labels go through `label`.

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** plotly reads some HTML in its labels, links included, and decodes these entities. */
const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// A chart is drawn when it comes near the screen, so that a page of hundreds opens at once.
const drawings = new WeakMap();
const nearScreen = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (!isIntersecting) continue;
      nearScreen.unobserve(target);
      setTimeout(drawings.get(target));
    }
  },
  { rootMargin: "300px" },
);

function chart(title, traces, { xaxis, yaxis, onclick, ...layout } = {}) {
  const plot = el("div.plot");
  drawings.set(plot, async () => {
    const axis = { gridcolor: themed("line"), linecolor: themed("line"), zeroline: false, automargin: true };
    const style = {
      margin: { l: 40, r: 8, t: 18, b: 24 },
      font: { family: getComputedStyle(plot).fontFamily, size: 11, color: themed("faint") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      hovermode: "x unified",
      hoverlabel: { bgcolor: themed("card"), font: { color: themed("text") }, namelength: -1 },
      xaxis: { ...axis, showgrid: false, showline: true, ...xaxis },
      yaxis: { ...axis, hoverformat: ".4~g", ...yaxis },
    };
    await Plotly.newPlot(plot, traces, { ...style, ...layout }, { responsive: true, displayModeBar: false });
    if (onclick) plot.on("plotly_click", ({ points }) => onclick(points[0]));
  });
  nearScreen.observe(plot);
  return el("figure", el("h4", title), plot);
}

/** A faint line through every point, and a bold one through their moving mean, which never reaches across an edit. */
function curveTraces({ x, y }, colour, name, edits) {
  const reach = Math.floor(y.length / 25);
  const line = { x, y, name: label(name), mode: y.length < 3 ? "lines+markers" : "lines" };
  if (!reach) return [{ ...line, line: { color: colour, width: 2 } }];
  const parts = x.map((step) => edits.filter((edit) => edit.step <= step).length);
  const smooth = parts.map((part, at) =>
    mean(y.slice(Math.max(parts.indexOf(part), at - reach), Math.min(parts.lastIndexOf(part), at + reach) + 1)),
  );
  return [
    { ...line, opacity: 0.3, line: { color: colour, width: 1 } },
    { ...line, y: smooth, hoverinfo: "skip", line: { color: colour, width: 2 } },
  ];
}

function evaluationTrace(evaluations, colour, name) {
  return {
    x: evaluations.map((each) => each.step),
    y: evaluations.map((each) => each.reward),
    error_y: { array: evaluations.map((each) => each.stderr ?? 0), color: colour, thickness: 1.3, width: 3 },
    text: evaluations.map((each) => (each.left_out ? `${percent(each.left_out)} left out` : "")),
    name: label(name),
    mode: "lines+markers+text",
    textposition: "bottom center",
    cliponaxis: false,
    line: { color: colour, width: 1, dash: "dot" },
    marker: { color: themed("card"), size: 7, line: { color: colour, width: 1.6 } },
  };
}

/** Vertical lines, for `{step, text, colour}`. */
function stepMarks(marks) {
  return {
    shapes: marks.map(({ step, colour }) => ({
      type: "line",
      x0: step,
      x1: step,
      yref: "paper",
      y0: 0,
      y1: 1,
      line: { color: colour, width: 1.3, dash: "dash" },
    })),
    annotations: marks.map(({ step, text, colour }) => ({
      x: step,
      yref: "paper",
      y: 1,
      yanchor: "bottom",
      text: label(text),
      showarrow: false,
      font: { color: colour },
    })),
  };
}
