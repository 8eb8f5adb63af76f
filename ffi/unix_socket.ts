// Unix sockets that carry whole messages, and descriptors with them. Their names are abstract, so they leave no file,
// and none of their calls blocks.
import { checked, errno, libc, LINUX, LINUX_LAYOUTS } from "./libc.ts";
import { hostAddress } from "./pointer.ts";

const { msghdr, iovec, cmsghdr, ucred, pollfd } = LINUX_LAYOUTS;
const FLAGS = LINUX.SOCK_NONBLOCK | LINUX.SOCK_CLOEXEC;
const MOST_MESSAGE_BYTES = 1024;

export interface Message {
  /** Empty if the peer has gone. */
  readonly text: string;
  readonly descriptor?: number;
}

function address(name: string): Uint8Array<ArrayBuffer> {
  // The family, then the zero byte that makes a name abstract.
  return Uint8Array.of(LINUX.AF_UNIX, 0, 0, ...new TextEncoder().encode(name));
}

/** A `msghdr` and all that it points to, in one piece of memory that therefore lives as long as it does. */
class Envelope {
  static readonly #CONTROL = msghdr.size + iovec.size;
  static readonly #DESCRIPTOR = Envelope.#CONTROL + cmsghdr.size;
  static readonly #TEXT = Envelope.#DESCRIPTOR + 4;
  readonly bytes = new Uint8Array(Envelope.#TEXT + MOST_MESSAGE_BYTES);
  readonly text = this.bytes.subarray(Envelope.#TEXT);
  readonly #view = new DataView(this.bytes.buffer);

  /** The room for a descriptor is exactly one's, so the kernel closes any others that a peer sends. */
  seal(textBytes: number, descriptor: number | undefined): this {
    const base = Number(hostAddress(this.bytes));
    const view = this.#view;
    const set = (at: number, value: number) => view.setBigUint64(at, BigInt(value), true);
    set(msghdr.fields.msg_iov, base + msghdr.size);
    set(msghdr.fields.msg_iovlen, 1);
    set(msghdr.size + iovec.fields.iov_base, base + Envelope.#TEXT);
    set(msghdr.size + iovec.fields.iov_len, textBytes);
    if (descriptor === undefined) return this;
    set(msghdr.fields.msg_control, base + Envelope.#CONTROL);
    set(msghdr.fields.msg_controllen, cmsghdr.size + 4);
    set(Envelope.#CONTROL + cmsghdr.fields.cmsg_len, cmsghdr.size + 4);
    view.setInt32(Envelope.#CONTROL + cmsghdr.fields.cmsg_level, LINUX.SOL_SOCKET, true);
    view.setInt32(Envelope.#CONTROL + cmsghdr.fields.cmsg_type, LINUX.SCM_RIGHTS, true);
    view.setInt32(Envelope.#DESCRIPTOR, descriptor, true);
    return this;
  }

  /** The one that was received, if any. */
  get descriptor(): number | undefined {
    const descriptor = this.#view.getInt32(Envelope.#DESCRIPTOR, true);
    return descriptor < 0 ? undefined : descriptor;
  }
}

export class UnixSocket implements Disposable {
  readonly descriptor: number;
  #closed = false;

  constructor(descriptor: number) {
    this.descriptor = descriptor;
  }

  static #open(): UnixSocket {
    return new UnixSocket(checked("socket", libc().socket(LINUX.AF_UNIX, LINUX.SOCK_SEQPACKET | FLAGS, 0)));
  }

  static listen(name: string): UnixSocket {
    const socket = UnixSocket.#open();
    const at = address(name);
    try {
      checked("bind", libc().bind(socket.descriptor, at, at.length));
      checked("listen", libc().listen(socket.descriptor, LINUX.SOMAXCONN));
    } catch (error) {
      socket.close();
      throw error;
    }
    return socket;
  }

  /** "absent" if nothing listens there, and "busy" if too many are waiting to be accepted. */
  static connect(name: string): UnixSocket | "absent" | "busy" {
    const socket = UnixSocket.#open();
    const at = address(name);
    const result = libc().connect(socket.descriptor, at, at.length);
    if (result === 0) return socket;
    using _failed = socket;
    if (errno() === LINUX.ECONNREFUSED) return "absent";
    if (errno() !== LINUX.EAGAIN) checked("connect", result);
    return "busy";
  }

  /** Those of some sockets that have a connection or a message waiting, or whose peer has gone. */
  static ready(sockets: readonly UnixSocket[]): UnixSocket[] {
    const list = UnixSocket.#pollList(sockets);
    libc().poll(list, BigInt(sockets.length), 0);
    return sockets.filter((_, i) => list.getInt16(i * pollfd.size + pollfd.fields.revents, true) !== 0);
  }

  static #pollList(sockets: readonly UnixSocket[]): DataView<ArrayBuffer> {
    const list = new DataView(new ArrayBuffer(sockets.length * pollfd.size));
    sockets.forEach(({ descriptor }, i) => {
      list.setInt32(i * pollfd.size + pollfd.fields.fd, descriptor, true);
      list.setInt16(i * pollfd.size + pollfd.fields.events, LINUX.POLLIN, true);
    });
    return list;
  }

  /** Waits on another thread until it is ready, or until the time is up or a signal comes. */
  async wait(milliseconds: number): Promise<void> {
    await libc().pollAsync(UnixSocket.#pollList([this]), 1n, Math.ceil(milliseconds));
  }

  /** Has the kernel send this process SIGURG whenever it becomes ready. */
  signalWhenReady(): this {
    const { fcntl } = libc();
    fcntl(this.descriptor, LINUX.F_SETOWN, Deno.pid);
    fcntl(this.descriptor, LINUX.F_SETSIG, LINUX.SIGURG);
    fcntl(this.descriptor, LINUX.F_SETFL, LINUX.O_NONBLOCK | LINUX.O_ASYNC);
    return this;
  }

  /** Accepts this user's connections and hangs up on others', until none is waiting or no descriptor is left. */
  *acceptSameUser(): Generator<UnixSocket> {
    for (;;) {
      const descriptor = libc().accept4(this.descriptor, null, null, FLAGS);
      if (descriptor < 0) return;
      const socket = new UnixSocket(descriptor);
      if (socket.peer().uid === libc().geteuid()) yield socket;
      else socket.close();
    }
  }

  /** Who is at the other end, on the kernel's word. */
  peer(): { pid: number; uid: number } {
    const words = new Uint32Array(ucred.size / 4);
    const size = Uint32Array.of(ucred.size);
    checked("getsockopt", libc().getsockopt(this.descriptor, LINUX.SOL_SOCKET, LINUX.SO_PEERCRED, words, size));
    return { pid: words[ucred.fields.pid / 4], uid: words[ucred.fields.uid / 4] };
  }

  /** If the peer has gone, nothing is sent, and the next `receive` tells. */
  send({ text, descriptor }: Message): void {
    const envelope = new Envelope();
    const { written } = new TextEncoder().encodeInto(text, envelope.text);
    libc().sendmsg(this.descriptor, envelope.seal(written, descriptor).bytes, LINUX.MSG_NOSIGNAL);
  }

  /** Undefined if none has come yet. A descriptor is closed unseen unless it is `expected`. */
  receive({ expected = false } = {}): Message | undefined {
    const envelope = new Envelope().seal(MOST_MESSAGE_BYTES, expected ? -1 : undefined);
    const length = Number(libc().recvmsg(this.descriptor, envelope.bytes, LINUX.MSG_CMSG_CLOEXEC));
    if (length < 0) return errno() === LINUX.EAGAIN ? undefined : { text: "" };
    const text = new TextDecoder().decode(envelope.text.subarray(0, length));
    return { text, descriptor: expected ? envelope.descriptor : undefined };
  }

  close(): void {
    if (!this.#closed) libc().close(this.descriptor);
    this.#closed = true;
  }

  [Symbol.dispose](): void {
    this.close();
  }
}
