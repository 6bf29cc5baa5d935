// The names and meanings of the figures that are charted.

const LOGGED = "logged/";

/** Each group's figures, in their order on the page: the curve's name, its title, and what it is. */
const OF_THE_SERVER = {
  Learning: [
    ["loss", "Loss per token", "The step's loss, divided by the weight of its tokens."],
    ["grad_norm", "Gradient norm", "As optim_step returns it, before clipping."],
    ["learning_rate", "Learning rate", ""],
  ],
  "Reinforcement learning": [
    ["logprob_gap", "Sampler–trainer gap", "The mean absolute difference of their logprobs, over the sampled tokens."],
    ["kl", "Sampler–trainer KL (estimate)", "The k3 estimate, from the sampled tokens."],
    ["entropy", "Entropy (estimate)", "Minus the mean of the sampled tokens' logprobs."],
    ["clip_fraction", "Clip fraction", "The share of sampled tokens whose gradient the loss clipped."],
    ["advantage_std", "Spread of advantages", "Their standard deviation over the sampled tokens."],
    ["reply_tokens", "Reply length", "The mean tokens of the replies sampled since the step before."],
    ["cut_off_fraction", "Share of replies cut off", "Those that reached max_tokens."],
  ],
  "Where a step's time went": [
    ["time/step", "Seconds in all", "Since the step before."],
    ["time/sampling", "Seconds sampling", "While any sample of this run's weights was under way."],
    ["time/passes", "Seconds in passes", "This run's share of forward and backward passes."],
    ["time/optimizer", "Seconds in the optimiser", ""],
    ["time/publishing", "Seconds publishing weights", "Handing the weights to the sampler."],
    ["time/other", "Seconds elsewhere", "In the script, in saves, and waiting for other runs."],
  ],
  Totals: [
    ["step_tokens", "Tokens in a step", "With those that carry no weight."],
    ["loss_sum", "Summed loss", "The step's loss:sum. It grows with the batch."],
    ["old_loss_sum", "Summed loss (older record)", "From an earlier Tinsmith. For a custom loss, this is not the loss."],
  ],
};
const KNOWN = Object.entries(OF_THE_SERVER).flatMap(([group, figures]) =>
  figures.map(([name, title, meaning]) => ({ name, title, meaning, group })),
);
/** What a script logs under such a name says whether it is learning, and so comes first. */
const HEADLINE = /^logged\/((train|validation|val|eval|test)[/_])?(reward|reward\/mean|loss|accuracy)$/;

export const GROUPS = ["Learning", "Reinforcement learning", "Logged by the script", "Where a step's time went", "Totals"];

export function describeFigure(name) {
  const known = KNOWN.find((figure) => figure.name === name);
  if (known) return known;
  const group = HEADLINE.test(name) ? "Learning" : "Logged by the script";
  return { name, title: name.slice(LOGGED.length), meaning: "Logged by the script.", group };
}

/** The descriptions of the named figures, in their order on the page. */
export function inOrder(names) {
  const logged = [...new Set(names)].filter((name) => name.startsWith(LOGGED)).sort();
  const figures = [...logged.map(describeFigure), ...KNOWN.filter((figure) => names.includes(figure.name))];
  return GROUPS.flatMap((group) => figures.filter((figure) => figure.group === group));
}

/** The figures that the table of runs shows until the user chooses. */
export function headlines(names) {
  const first = names.filter((name) => HEADLINE.test(name)).slice(0, 2);
  return [...first, "loss"];
}
