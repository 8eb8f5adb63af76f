import { CudaError, isSticky } from "../../ffi/errors.ts";
import type { Token } from "./sharing/token.ts";
import type { Driver, DriverKernel, Feature, Handle } from "./driver.ts";

/** Something that lives on a device, and is closed with it. */
export interface Resource {
  close(): void;
}

/** Hears of changes on a device. It must not call the driver, since they can come in the middle of another call. */
export interface DeviceListener {
  captureChanged(): void;
  /** `slot` is the stream's. */
  streamClosed(slot: number): void;
}

/** A stream's work, which may outlast the stream. */
export interface Work {
  /** Whether the stream has gone. */
  readonly ended: boolean;
  idle(): boolean;
  /** Notes that all of it has been seen to finish. */
  complete(): void;
  /** Whether it is another library's stream, which that may have destroyed. */
  readonly foreign: boolean;
  /** Blocks until all of it has finished. */
  finish(): void;
  abandon(): void;
}

/** The way to the driver for one GPU, and the state that everything on that GPU shares. */
export class Context {
  readonly driver: Driver;
  readonly ordinal: number;
  readonly handle: Handle;
  readonly resources = new Set<Resource>();
  readonly listeners = new Set<DeviceListener>();
  /** The timelines that may have unfinished work. */
  readonly timelines = new Set<Work>();
  /** The first sticky error. */
  fault: CudaError | undefined;
  /** The graph being captured. A capture is synchronous, so there is at most one. */
  capture: Resource | undefined;
  closed = false;
  /** Wrapped memory that is freed, and whose owners have yet to be told. */
  deferredFrees: { fences(): readonly unknown[]; collect(): boolean } | undefined;
  /** Buffers that other libraries have been given. `collect` takes back those that they have let go of. */
  exports: { collect(): boolean } | undefined;
  /** How many others are using memory that no close may take away, and the close that is waiting for them. */
  keepers = 0;
  deferredClose: (() => void) | undefined;
  /** Whether a launch has to look for arguments that may be away from the GPU. */
  hasEvictables = false;
  /** How much more the driver has been seen to give than it reports as free. */
  unreportedBytes = 0;
  readonly #spareEvents: Handle[] = [];

  constructor(driver: Driver, ordinal: number) {
    this.driver = driver;
    this.ordinal = ordinal;
    this.handle = driver.openContext(ordinal);
  }

  /** Runs driver calls on this GPU, whichever is current, and leaves the current one as it was. */
  call<T>(action: (driver: Driver) => T): T {
    this.checkHealthy();
    const driver = this.driver;
    let previous = this.handle;
    try {
      previous = driver.currentContext();
      if (previous !== this.handle) driver.setContext(this.handle);
      return action(driver);
    } catch (error) {
      if (isSticky(error)) this.fault ??= error;
      throw error;
    } finally {
      // With no context current, CUDA's runtime takes GPU 0 to be, so leaving that one bound changes nothing.
      if (previous !== this.handle && (previous !== 0n || this.ordinal !== 0)) driver.setContext(previous);
    }
  }

  /** `call` for a kernel launch. A closure and a `finally` would be a fifth of what gpupool adds to one. */
  launch(kernel: DriverKernel, shape: Int32Array, stream: Handle): void {
    try {
      if (!this.closed && this.fault === undefined && this.driver.isCurrent(this.handle)) {
        return kernel.launch(shape, stream);
      }
    } catch (error) {
      if (isSticky(error)) this.fault ??= error;
      throw error;
    }
    this.#launchFromElsewhere(kernel, shape, stream);
  }

  #launchFromElsewhere(kernel: DriverKernel, shape: Int32Array, stream: Handle): void {
    this.call(() => kernel.launch(shape, stream));
  }

  checkOpen(): void {
    if (this.closed) throw new TypeError("The device is closed");
  }

  checkHealthy(): void {
    this.checkOpen();
    const cause = this.fault;
    if (cause === undefined) return;
    const message = `GPU ${this.ordinal} is unusable until the process restarts. Its first fault: ${cause.message}`;
    throw new CudaError(cause.code, message, { cause });
  }

  /** Before a token is opened. If a Worker of this process owned it and has ended, that must not be waited for. */
  prepareToOpen({ owner }: Token): void {
    this.checkOpen();
    this.driver.exchange.checkAvailable();
    if (owner === this.driver.exchange.owner && this.capture === undefined) {
      this.driver.reclaimFromWorkers({ wait: false });
    }
  }

  supports(feature: Feature): boolean {
    return this.call((driver) => driver.supports(this.ordinal, feature));
  }

  /** For a token, which names its GPU by its UUID or the start of that. A simulated GPU reaches every other's memory. */
  checkSameGpu(theirs: string): void {
    const ours = this.call((driver) => driver.deviceUuid(this.ordinal));
    if (ours.startsWith(theirs)) return;
    const [wanted, found] = [theirs, ours].map((uuid) => `GPU-${uuid.slice(0, 8)}…`);
    throw new TypeError(
      `The token is for ${wanted}, but this device (GPU ${this.ordinal}) is ${found}. ` +
        "See nvidia-smi -L and CUDA_VISIBLE_DEVICES.",
    );
  }

  /** Throws if `what`, which is this device's, is about to be used on a stream whose `owner` is another. */
  checkOwnsStream(owner: Context, what: string): void {
    if (owner === this) return;
    throw new TypeError(
      `${what} belongs to another Device (GPU ${this.ordinal}) than the stream (GPU ${owner.ordinal})`,
    );
  }

  checkNotCapturing(action: string): void {
    if (this.capture !== undefined) throw new TypeError(`Cannot ${action} while a graph is being captured`);
  }

  /** Runs a step of closing. A fault has taken the resource already, and must not stop the other steps. */
  ignoringFault(step: () => void): void {
    try {
      step();
    } catch (error) {
      if (!isSticky(error)) throw error;
    }
  }

  /** Gives a handle back to the driver. */
  release(action: (driver: Driver) => void): void {
    this.ignoringFault(() => this.call(action));
  }

  synchronize(): void {
    this.checkNotCapturing("synchronize the device");
    this.call((driver) => driver.synchronize());
  }

  /** Waits for all work on the GPU, even that of streams that are gone. Unlike `synchronize`, it breaks no capture. */
  waitForAll(): void {
    this.call((driver) => driver.waitForAll());
  }

  /** Whether any stream has unfinished work. It asks each. */
  get busy(): boolean {
    return [...this.timelines].some((work) => !work.idle());
  }

  /** Waits for every stream of this device, and if one is another library's, which may be gone, for the whole GPU. */
  drain(): void {
    const wrapped = [...this.timelines].some(({ foreign }) => foreign);
    if (wrapped) this.waitForAll();
    for (const timeline of this.timelines) {
      if (wrapped) timeline.complete();
      else timeline.finish();
    }
  }

  /** The same, but for other libraries' streams. Waiting for those is for teardown, since it takes the whole GPU. */
  drainOwn(): void {
    for (const timeline of this.timelines) if (!timeline.foreign) timeline.finish();
  }

  /** The most that the GPU could give now. */
  freeBytes(): number {
    return this.call((driver) => {
      const { free, total } = driver.memoryInfo();
      return Math.min(total, Math.max(free + this.unreportedBytes, driver.sharedHostBytes(this.ordinal)));
    });
  }

  /** Puts off the end of a close until the result is called. That runs `letGo` first, for which the driver still works. */
  keepOpen(letGo: () => void): () => void {
    this.keepers++;
    return () => {
      this.keepers--;
      this.whileOpen(() => {
        letGo();
        this.deferredClose?.();
      });
    };
  }

  /** Runs a step of closing that had to be put off, as on a device that is open. */
  whileOpen(step: () => void): void {
    const { closed } = this;
    this.closed = false;
    try {
      step();
    } finally {
      this.closed ||= closed;
    }
  }

  setCapture(graph: Resource | undefined): void {
    this.capture = graph;
    for (const listener of this.listeners) listener.captureChanged();
  }

  /** Records an event, which is the caller's until `recycle`. */
  record(stream: Handle): Handle {
    return this.call((driver) => {
      if (this.#spareEvents.length === 0) this.#spareEvents.push(driver.createEvent());
      driver.recordEvent(this.#spareEvents.at(-1)!, stream);
      return this.#spareEvents.pop()!;
    });
  }

  recycle(event: Handle): void {
    this.#spareEvents.push(event);
  }

  destroyEvents(): void {
    while (this.#spareEvents.length > 0) {
      this.release((driver) => driver.destroyEvent(this.#spareEvents.at(-1)!));
      this.#spareEvents.pop();
    }
  }
}
