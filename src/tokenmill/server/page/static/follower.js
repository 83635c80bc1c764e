// Keeps a scrolling element at its end, unless the reader has scrolled up.

const SLACK_PIXELS = 4; // A zoomed page scrolls by fractions of a pixel.

export class Follower {
  #element;
  #isFollowing = true;
  #lastTop = 0;

  constructor(element) {
    this.#element = element;
    element.addEventListener("scroll", () => this.#noticeScrolling());
    new ResizeObserver(() => this.follow(() => {})).observe(element);
  }

  /** Makes a change to the element's content, and then shows the end if it was being followed. */
  follow(change) {
    this.#noticeScrolling();
    change();
    if (this.#isFollowing) this.jumpToEnd();
  }

  jumpToEnd() {
    this.#element.scrollTop = this.#element.scrollHeight;
    this.#noticeScrolling();
  }

  // The end also leaves the view when the element shrinks, so only a move upwards stops following.
  #noticeScrolling() {
    const { scrollTop, scrollHeight, clientHeight } = this.#element;
    if (scrollHeight - scrollTop - clientHeight < SLACK_PIXELS) this.#isFollowing = true;
    else if (scrollTop < this.#lastTop) this.#isFollowing = false;
    this.#lastTop = scrollTop;
  }
}
