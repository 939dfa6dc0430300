document.title = `${RUNS.map((run) => run.name).join(", ")} · inflight-rl`;
const sections = [overviewSection, environmentsSection, trainingSection, timelineSection, groupsSection];
document.querySelector("main").append(...sections.map((make) => make()).filter(Boolean));
