// One group: its prompt, and its rollouts side by side, the most advantaged first.

const LONG_CHARACTERS = 600; // a transcript beyond this gets a wider column

function turnTexts({ text = "", reasoning = "", calls = [] }) {
  return [reasoning, text, ...calls.map((call) => call.join(" "))];
}

function turnView({ role, text, reasoning, calls = [], images = [] }, group) {
  return el(
    role === "assistant" ? "div.turn.assistant" : "div.turn",
    el("div.role", visible(role)),
    images.map((place) => el("img.thumbnail", { src: group.images[place], alt: "an image in this message" })),
    reasoning && el("div.text.reasoning", visible(reasoning)),
    text ? el("div.text", visible(text)) : !calls.length && el("div.small.faint", "(empty)"),
    calls.map(([name, args]) => el("div.text.call", el("strong", visible(name)), " ", visible(args))),
  );
}

const turnsView = (turns, group) => el("div.turns", turns.map((turn) => turnView(turn, group)));

function answerView({ answer }) {
  return answer != null && el("div.turn.answer", el("div.role", "reference answer"), el("div.text", visible(answer)));
}

function groupView(group) {
  const rollouts = [...group.rollouts].sort((a, b) => b.summary.advantage - a.summary.advantage);
  const largest = Math.max(...rollouts.map(({ summary }) => Math.abs(summary.advantage)));
  const long = rollouts.some(({ turns }) => turns.flatMap(turnTexts).join("").length > LONG_CHARACTERS);
  const facts = `step ${group.step} · example ${visible(group.example_id)} · group ${group.group_id}`;
  return [
    el("div.row", el("h3", keyed(envColour(group.env), group.env)), el("span.faint", facts)),
    el("div", group.prompt.map((turn) => turnView(turn, group)), answerView(group)),
    el(
      long ? "div.rollouts.long" : "div.rollouts",
      rollouts.map((rollout) => (group.demonstration ? demonstrationView : rolloutView)(rollout, group, largest)),
    ),
  ];
}

function demonstrationView({ summary, turns }, group) {
  const head = el("div.row", el("strong", "demonstration"), el("span.push", count(summary.completion_tokens, "token")));
  return el("div.rollout", head, turnsView(turns, group));
}

function rolloutView({ summary, turns, suspect }, group, largest) {
  const { reward, advantage, start_version: oldest, end_version: newest } = summary;
  const tone = advantage > 0 ? "good" : advantage < 0 ? "bad" : "faint";
  const width = largest ? (50 * Math.abs(advantage)) / largest : 0;
  const tags = [
    summary.truncated && "truncated",
    summary.timed_out && "timed out",
    summary.masked && "not trained on",
    summary.tool_errors && count(summary.tool_errors, "tool error"),
  ];
  const facts = [
    ...Object.entries(summary.components).map(([name, value]) => `${name} ${figure(value)}`),
    count(summary.completion_tokens, "token"),
    oldest === newest ? `version ${oldest}` : `versions ${oldest} to ${newest}`,
  ];
  return el(
    suspect ? "div.rollout.suspect" : "div.rollout",
    el("div.row", el("strong", `${summary.role ? `${summary.role}: ` : ""}reward ${figure(reward)}`), el(`span.push.${tone}`, `advantage ${signed(advantage)}`)),
    el(`div.advantage.${tone}`, el("div", { style: `${advantage > 0 ? "left" : "right"}: 50%; width: ${width}%` })),
    el(
      "div.row.small.faint",
      facts.map((text) => el("span", text)),
      tags.filter(Boolean).map((text) => el("span.tag", text)),
      suspect && el("span.tag.alert", "shows the change"),
    ),
    turnsView(turns, group),
  );
}
