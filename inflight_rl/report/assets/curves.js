// The curves: a card for each environment, and one for training as a whole.

const ENV_METRICS = new Map([
  ["completion_tokens", "Reply tokens"],
  ["share", "Share of each step's groups"],
  ["level", "Mean level of difficulty"],
  ["left_out_share", "Share of groups left out"],
]);
const RUN_METRICS = new Map([
  ["loss", "Loss"],
  ["held_out_loss", "Held-out loss on demonstrations"],
  ["grad_norm", "Gradient norm"],
  ["entropy", "Entropy"],
  ["mismatch_kl", "KL from server to trainer"],
  ["constant_share", "Share of groups with equal rewards"],
  ["truncated_share", "Share of rollouts truncated"],
  ["staleness", "Staleness"],
  ["slot_use", "Share of slots in use"],
  ["step_s", "Seconds a step"],
]);

function environmentsSection() {
  const help =
    "Bold lines are moving means. Drag to zoom, double-click to go back, and click a step to read its groups.";
  return (
    ENV_NAMES.length > 0 && section("environments", "Environments", el("p.small.faint", help), ENV_NAMES.map(envCard))
  );
}

function trainingSection() {
  const sources = RUNS.map((run) => ({ run, colour: runColour(run), curves: new Map(run.metrics) }));
  const charts = metricCharts(sources, RUN_METRICS, stepMarks(RUNS.flatMap((run) => runMarks(run))));
  const card = el("div.card", legend(), el("div.charts", charts.main), charts.others);
  return RUNS.some((run) => run.step) && section("training", "Training", card);
}

function legend() {
  return SEVERAL && el("span.row.small", SEED_SETS.map(seedsLegend));
}

/** The warm-up's end, rewinds, and the edits that bear on an environment, or all of them. */
function runMarks(run, env) {
  const edits = run.edits.filter((edit) => !env || !edit.env || edit.env === env);
  return [
    ...(0 < run.sft_steps && run.sft_steps < run.step
      ? [{ step: run.sft_steps, text: "RL begins", colour: themed("faint") }]
      : []),
    ...run.rewinds.map((step) => ({ step, text: "rewound", colour: themed("faint") })),
    ...[...new Set(edits.map(({ step }) => step))].map((step) => ({ step, text: "edited", colour: themed("accent") })),
  ];
}

function envCard(name) {
  const pairs = withEnv(name);
  const sources = (kind) =>
    pairs.map(([run, env]) => ({
      run,
      env,
      colour: SEVERAL ? runColour(run) : envColour(name),
      curves: new Map(env[kind]),
    }));
  const marks = pairs.flatMap(([run]) => [
    ...runMarks(run, name),
    ...run.findings
      .filter((finding) => finding.env === name)
      .map(({ step }) => ({
        step,
        text: seedsOf(run).length > 1 ? "" : `step ${step}`, // those of several seeds would overlap
        colour: SEVERAL ? runColour(run) : themed("alert"),
      })),
  ]);
  const layout = { ...stepMarks(marks), onclick: (point) => browseStep(RUNS[point.data.meta], name, point.x) };
  const weights = new Map(pairs.flatMap(([, env]) => env.weights));
  const components = curveNames(sources("components")).map((key) => {
    const kind = weights.get(key) ? ` weight ${weights.get(key)}` : weights.size ? " not rewarded" : "";
    return comparedChart([key, el("span.faint", kind)], sources("components"), key, layout);
  });
  const leavesOut = pairs.some(([, env]) => env.left_out > 0);
  const matters = { left_out_share: leavesOut, share: ENV_NAMES.length > 1 };
  const titles = new Map([...ENV_METRICS].filter(([key]) => matters[key] ?? true));
  const metrics = metricCharts(sources("metrics"), titles, layout, "reward");
  const phrases = pairs
    .filter(([, env]) => env.phrase)
    .map(([run, env]) => {
      return el("span.small.faint", SEVERAL && `${run.name}: `, visible(phraseText(env.phrase)));
    });
  return el(
    "div.card.env",
    el("div.row", el("h3", SEVERAL ? name : keyed(envColour(name), name)), legend(), phrases),
    el("div.charts", rewardChart(sources("metrics"), layout), components, metrics.main),
    metrics.others,
  );
}

function rewardChart(sources, layout) {
  const named = (run, what) => (SEVERAL ? `${run.name}, ${what}` : what);
  const training = sources
    .filter(({ curves }) => curves.has("reward"))
    .map(({ run, colour, curves }) => ({
      run,
      traces: curveTraces(curves.get("reward"), colour, named(run, "training"), run.edits),
    }));
  const heldOut = sources
    .filter(({ env }) => env.evaluations.length)
    .map(({ run, env, colour }) => ({
      run,
      traces: [evaluationTrace(env.evaluations, SEVERAL ? colour : themed("text"), named(run, "held out"))],
    }));
  const traces = [...withBands(training, "training"), ...withBands(heldOut, "held out")];
  if (!traces.length) return el("p.faint", "No rollouts yet.");
  const evaluated = sources.find(({ env }) => env.evaluations.length)?.env;
  const bars = traces.some(({ error_y: error }) => error?.array) ? ", ± one standard error" : "";
  const key = evaluated ? ` ○ held-out ${evaluated.eval_metric ?? "reward"}${bars}` : "";
  const made = chart(["Reward ", el("span.faint", ` — training ${key}`)], traces, layout);
  made.classList.add("wide");
  return made;
}

/** Charts of the metrics that have `titles`, and a fold with all the others but `drawn`. */
function metricCharts(sources, titles, layout, drawn) {
  const names = curveNames(sources);
  const rest = names.filter((key) => !titles.has(key) && key !== drawn).sort();
  const charts = (keys) => keys.map((key) => comparedChart(titles.get(key) ?? key, sources, key, layout));
  return {
    main: charts([...titles.keys()].filter((key) => names.includes(key))),
    others: rest.length > 0 && folded(`${rest.length} more metrics`, () => el("div.charts", charts(rest))),
  };
}

function curveNames(sources) {
  return [...new Set(sources.flatMap(({ curves }) => [...curves.keys()]))];
}

function comparedChart(title, sources, key, layout) {
  const drawn = sources
    .filter(({ curves }) => curves.has(key))
    .map(({ run, colour, curves }) => ({
      run,
      traces: curveTraces(curves.get(key), colour, SEVERAL ? run.name : key, run.edits),
    }));
  return chart(title, withBands(drawn, key), layout);
}
