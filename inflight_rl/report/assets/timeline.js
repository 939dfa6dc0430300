// Rollouts and training steps against the clock, a few steps at a time.

function timelineSection() {
  const options = RUNS.flatMap((run) => run.timeline.map((stretch) => ({ run, stretch })));
  if (!options.length) return null;
  const view = el("div.tall");
  const draw = () => {
    view.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
    view.replaceChildren(...stretchView(options[picker.selectedIndex]));
  };
  const names = options.map(
    ({ run, stretch }) => `${SEVERAL ? `${run.name}, ` : ""}steps ${stretch.first} to ${stretch.last}`,
  );
  const picker = choice(names, draw);
  picker.ariaLabel = "Steps of the timeline";
  picker.selectedIndex = Math.floor(options[0].run.timeline.length / 2);
  draw();
  return section("timeline", "Timeline", el("div.card", picker, view));
}

function stretchView({ run, stretch }) {
  const rows = packed(stretch.rollouts);
  const height = Math.max(...rows) + 1;
  const envs = [...new Set(stretch.rollouts.map((each) => each.env))];
  const lines = envs.map((env) => {
    const own = stretch.rollouts.map((each, at) => ({ ...each, row: rows[at] })).filter((each) => each.env === env);
    const text = (each) =>
      label(`${env} · step ${each.step} · reward ${figure(each.reward)} · ${figure(each.seconds)} s`);
    return {
      x: own.flatMap(({ start, seconds }) => [start, start + seconds / 2, start + seconds, null]),
      y: own.flatMap(({ row }) => [row, row, row, null]),
      text: own.flatMap((each) => Array(4).fill(text(each))),
      customdata: own.flatMap((each) => Array(4).fill(each.step)),
      meta: ENV_NAMES.indexOf(env),
      mode: "lines",
      hoverinfo: "text",
      line: { color: envColour(env), width: Math.min(8, Math.max(1, 210 / height)) },
    };
  });
  const steps = {
    type: "bar",
    orientation: "h",
    yaxis: "y2",
    y: stretch.steps.map(() => "trainer"),
    base: stretch.steps.map(({ end, seconds }) => end - seconds),
    x: stretch.steps.map(({ seconds }) => seconds),
    text: stretch.steps.map(({ step }) => `step ${step}`),
    hovertext: stretch.steps.map(({ step, seconds }) => `step ${step} · busy for ${figure(seconds)} s`),
    hoverinfo: "text",
    insidetextanchor: "middle",
    marker: { color: themed("faint"), line: { color: themed("card"), width: 1 } },
  };
  const drawn = chart("", [...lines, steps], {
    hovermode: "closest",
    xaxis: { title: { text: "seconds" }, showgrid: true },
    yaxis: { domain: [0, 0.88], range: [-1, height], title: { text: "rollouts in flight" }, showgrid: false },
    yaxis2: { domain: [0.9, 1], fixedrange: true },
    onclick: ({ data, customdata }) => customdata && browseStep(run, ENV_NAMES[data.meta], customdata),
  });
  const sampled =
    stretch.total > rows.length ? ` It is a sample of ${rows.length} of their ${count(stretch.total, "rollout")}.` : "";
  const help = `A line is a rollout that these steps trained on, and a bar is the trainer's busy time, up to a step's end.${sampled}`;
  return [
    drawn,
    el(
      "p.row.small",
      envs.map((env) => keyed(envColour(env), env)),
      el("span.faint.push", help),
    ),
  ];
}

/** For rollouts in the order that they started, the lowest row that was free. */
function packed(rollouts) {
  const freeAt = [];
  return rollouts.map(({ start, seconds }) => {
    const free = freeAt.findIndex((time) => time <= start);
    const row = free < 0 ? freeAt.length : free;
    freeAt[row] = start + seconds;
    return row;
  });
}
