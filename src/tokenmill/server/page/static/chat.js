// The chat box. Its conversation lives in this tab and nowhere else.

import { Turn } from "./turn.js";
import { byId } from "./view.js";

const FOLLOW_PIXELS = 40; // A reader who has scrolled up further than this is left in peace.

export class Chat {
  #api;
  #messages = [];
  #request = null; // The AbortController of the answer under way.
  #log = byId("turns");
  #box = byId("message");

  constructor(api) {
    this.#api = api;
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#send();
    });
    this.#box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#send();
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) this.#request?.abort();
    });
    byId("stop").addEventListener("click", () => this.#request?.abort());
    byId("clear").addEventListener("click", () => this.#clear());
  }

  focus() {
    this.#box.focus();
  }

  async #send() {
    const question = this.#box.value;
    if (this.#request || !question.trim()) return;
    const turn = new Turn(question);
    this.#box.value = "";
    this.#log.append(turn.element);
    this.#log.scrollTop = this.#log.scrollHeight;

    const asked = [...this.#messages, { role: "user", content: question }];
    await this.#stream(asked, turn);
    if (!turn.element.isConnected) return; // A new chat began meanwhile.
    if (turn.answer) {
      this.#messages = [...asked, { role: "assistant", content: turn.answer }];
    } else {
      // Kept in the conversation, a question that is too long would fail every later one too.
      this.#following(() => {
        this.#box.value ||= question; // The box grows, at the log's expense.
      });
    }
  }

  async #stream(messages, turn) {
    const request = new AbortController();
    this.#setRequest(request);
    try {
      for await (const chunk of this.#api.chat(messages, request.signal)) {
        this.#following(() => turn.add(chunk));
      }
    } catch (error) {
      this.#following(() => {
        if (request.signal.aborted) turn.markStopped();
        else turn.markFailed(error.message);
      });
    } finally {
      request.abort(); // Whatever ended the reading, nothing may go on generating.
      turn.end();
      this.#setRequest(null);
    }
  }

  #setRequest(request) {
    this.#request = request;
    const [shown, hidden] = (request ? ["stop", "send"] : ["send", "stop"]).map(byId);
    if (document.activeElement === hidden) this.focus();
    shown.hidden = false;
    hidden.hidden = true;
  }

  #following(change) {
    const log = this.#log;
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS;
    change();
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }

  #clear() {
    this.#request?.abort();
    this.#messages = [];
    this.#log.replaceChildren();
    this.focus();
  }
}
