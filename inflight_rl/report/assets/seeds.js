// Runs that differ only in their seed share a colour, and are drawn as their mean and range.

/** With the run itself. A seed that was run twice makes them no sample of seeds. */
function seedsOf(run) {
  const alike = RUNS.filter((other) => other.unseeded && other.unseeded === run.unseeded);
  return alike.length && new Set(alike.map(({ seed }) => seed)).size === alike.length ? alike : [run];
}

const SEED_SETS = [...new Set(RUNS.map((run) => seedsOf(run)[0]))].map(seedsOf);
const runColour = (run) => COLOURS[SEED_SETS.findIndex((runs) => runs.includes(run)) % COLOURS.length];

function seedsLegend(runs) {
  const names = runs.map(({ name }) => name).join(", ");
  return keyed(runColour(runs[0]), runs.length > 1 ? `${names}: mean and range of ${runs.length} seeds` : names);
}

/** `drawn` has `{run, traces}`. The last of a run's traces is the one that counts towards the mean. */
function withBands(drawn, name) {
  return SEED_SETS.flatMap((runs) => {
    const own = drawn.filter(({ run }) => runs.includes(run));
    const tagged = (run, traces) => traces.map((trace) => ({ ...trace, meta: RUNS.indexOf(run) }));
    if (own.length < 2) return own.flatMap(({ run, traces }) => tagged(run, traces));
    const faint = { opacity: 0.25, error_y: { visible: false } };
    const lines = own.map(({ traces }) => traces.at(-1));
    return [
      ...own.flatMap(({ run, traces }) => tagged(run, [{ ...traces[0], ...faint }])),
      ...tagged(own[0].run, bandTraces(lines, `${name}, mean of ${own.length} seeds`)),
    ];
  });
}

/** Over the steps that all of them span, so that the mean never jumps where one ends. */
function bandTraces(lines, name) {
  const { mode, marker = {}, line } = lines[0];
  const x = lines[0].x.filter((step) => lines.every((each) => each.x[0] <= step && step <= each.x.at(-1)));
  const columns = x.map((step) => lines.map((each) => valueAt(each, step)));
  const over = (combine) => columns.map((values) => (values.includes(null) ? null : combine(values)));
  const edge = { x, mode: "lines", hoverinfo: "skip", line: { width: 0 } };
  return [
    { ...edge, y: over((values) => Math.min(...values)) },
    { ...edge, y: over((values) => Math.max(...values)), fill: "tonexty", fillcolor: `${line.color}30` },
    { x, y: over(mean), name: label(name), mode, marker, line: { ...line, width: 2.5 } },
  ];
}

/** Between two of its points, on the line that is drawn there. Null beside an evaluation that failed. */
function valueAt({ x, y }, step) {
  const at = x.findIndex((each) => each >= step);
  if (x[at] === step) return y[at];
  if (y[at - 1] === null || y[at] === null) return null;
  return y[at - 1] + ((y[at] - y[at - 1]) * (step - x[at - 1])) / (x[at] - x[at - 1]);
}
