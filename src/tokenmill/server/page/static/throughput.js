// One engine's tokens a second, from its running total and its own clock.

const HISTORY_SECONDS = 60;
const SMOOTHING_SECONDS = 1.5; // Tokens come in steps, so the rate between two polls jitters.
const HEADROOM = 1.1;

export class Throughput {
  #samples = []; // Oldest first. The first one has no rate.

  add(time, total) {
    if (time <= this.#samples.at(-1)?.time) return; // A proxy repeated an old reply.
    this.#samples = this.#samples.filter((sample) => time - sample.time <= HISTORY_SECONDS);
    const base =
      this.#samples.findLast((sample) => time - sample.time >= SMOOTHING_SECONDS) ??
      this.#samples[0];
    this.#samples.push({ time, total, rate: base && (total - base.total) / (time - base.time) });
  }

  /** Undefined until there are two samples. */
  get latest() {
    return this.#samples.at(-1).rate;
  }

  get peak() {
    return Math.max(0, ...this.#samples.map((sample) => sample.rate ?? 0));
  }

  /** Fills the `.line` and `.area` paths of an SVG whose view box is the unit square. */
  draw(svg) {
    const now = this.#samples.at(-1).time;
    const top = this.peak * HEADROOM || 1;
    const points = this.#samples
      .filter((sample) => sample.rate !== undefined)
      .map(({ time, rate }) => [1 - (now - time) / HISTORY_SECONDS, 1 - rate / top]);
    const line = points.length ? `M${points.join("L")}` : "";
    svg.querySelector(".line").setAttribute("d", line);
    svg.querySelector(".area").setAttribute("d", line && `${line}V1H${points[0][0]}Z`);
  }
}
