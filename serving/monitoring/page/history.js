// What one replica has said since the page was opened. Times are seconds on the page's clock.

export const KEPT_S = 300;
const WINDOW_S = 4; // Counters jump once a step, so rates are taken over several polls.
const SILENT_S = 6; // With no answer for this long, nothing is known.

export const now = () => Date.now() / 1000;

class Series {
  samples = [];

  // `counters` only grow. When one falls, or `epoch` changes, they have started again.
  add(counters, extra = {}, epoch = "") {
    const time = now();
    const last = this.samples.at(-1);
    const fell = last && Object.keys(counters).some((name) => counters[name] < last.counters[name]);
    const run = last?.epoch === epoch && !fell ? last.run : time;
    const inWindow = (old) => old.run === run && (old === last || time - old.time <= WINDOW_S);
    const base = this.samples.find(inWindow);
    const gain = (name) => (base ? counters[name] - base.counters[name] : NaN);
    const gains = Object.fromEntries(Object.keys(counters).map((name) => [name, gain(name)]));
    this.samples.push({ time, run, epoch, counters, gains, seconds: time - base?.time, ...extra });
    this.samples = this.samples.filter((sample) => time - sample.time <= KEPT_S);
  }

  // [time, value] pairs. A value that is not known is NaN, and null marks a time with no answers.
  points(read) {
    return this.samples.flatMap((sample, index) => {
      const next = this.samples[index + 1]?.time ?? now();
      const point = [sample.time, read(sample)];
      return next - sample.time > SILENT_S ? [point, [sample.time, null]] : [point];
    });
  }

  // Seconds since the last answer, if that was too long ago. Otherwise 0.
  get silence() {
    const seconds = now() - (this.samples.at(-1)?.time ?? 0);
    return seconds > SILENT_S ? seconds : 0;
  }

  latest(read) {
    return this.silence ? NaN : read(this.samples.at(-1));
  }
}

export const rate = (name) => (sample) => sample.gains[name] / sample.seconds;
export const mean = (name) => ({ gains }) => gains[`${name}_sum`] / gains[`${name}_count`];

export class History {
  state = null;
  pipeline = new Series();
  metrics = new Series();

  addState(state) {
    const counters = {};
    state.stages.forEach((stage, position) => {
      counters[`busy${position}`] = stage.busy_s;
      counters[`link${position}`] = stage.link_bytes;
    });
    const split = JSON.stringify(state.stages.map((stage) => [stage.end_layer, stage.pids]));
    const kv = state.kv_used_tokens / state.kv_cache_tokens;
    const hasRecovered = state.recoveries > this.state?.recoveries; // Perhaps between two polls.
    this.pipeline.add(counters, { kv, ready: state.state === "ready" && !hasRecovered }, split);
    this.state = state;
  }
}
