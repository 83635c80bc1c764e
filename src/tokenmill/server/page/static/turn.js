// One question and its answer. Both only ever enter the document as text nodes.

import { Speedometer } from "./speedometer.js";
import { fromTemplate } from "./view.js";

export class Turn {
  element = fromTemplate("turn");
  #speedometer = new Speedometer();
  #remarks = [];

  constructor(question) {
    this.#part("question").textContent = question;
    this.element.ariaBusy = "true"; // A screen reader waits for the whole answer.
  }

  get answer() {
    return this.#part("answer").textContent;
  }

  add({ choices: [choice], usage }) {
    if (choice?.delta.reasoning) this.#part("thought").append(choice.delta.reasoning);
    if (choice?.delta.content) this.#part("answer").append(choice.delta.content);
    if (choice?.finish_reason === "length") this.#remarks.push("cut off at the length limit");
    this.#speedometer.count(usage.completion_tokens);
    this.#showSpeed();
  }

  markStopped() {
    this.#remarks.push("stopped");
    this.#showSpeed();
  }

  markFailed(message) {
    Object.assign(this.#part("problem"), { textContent: message, hidden: false });
  }

  end() {
    this.element.ariaBusy = null;
  }

  #showSpeed() {
    const phrases = [...this.#speedometer.describe(), ...this.#remarks];
    this.#part("speed").textContent = phrases.join(" · ");
  }

  #part(name) {
    return this.element.querySelector(`.${name}`);
  }
}
