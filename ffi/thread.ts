/** A Worker can be terminated at any turn of its event loop, and hears nothing of it. Only it has no `Window` class. */
export const IN_WORKER: boolean = !("Window" in globalThis);
