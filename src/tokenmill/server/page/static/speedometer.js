// The speed of one answer, as it reaches the browser.

import { formatCount, formatNumber, formatRate } from "./format.js";
import { seconds } from "./view.js";

// Over a shorter time, a rate would only measure how the network grouped the chunks.
const MIN_RATE_SECONDS = 0.1;

export class Speedometer {
  #sentAt = seconds();
  #first = null;
  #last = null;

  /** `tokens` is the server's running total, since a chunk may hold several. */
  count(tokens) {
    if (tokens === (this.#last?.tokens ?? 0)) return;
    this.#last = { tokens, time: seconds() };
    this.#first ??= this.#last;
  }

  /** What is known so far, as phrases. */
  describe() {
    const [first, last] = [this.#first, this.#last];
    if (!first) return [];
    const elapsed = last.time - first.time;
    const rate = (last.tokens - first.tokens) / elapsed;
    return [
      ...(elapsed >= MIN_RATE_SECONDS ? [`${formatRate(rate)} tokens a second`] : []),
      formatCount(last.tokens, "token"),
      `first after ${formatNumber(first.time - this.#sentAt, 2)} s`,
    ];
  }
}
