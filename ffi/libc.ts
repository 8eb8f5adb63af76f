// The parts of Linux's C library that sharing and Workers need, and that Deno does not offer.
import { LIBC } from "./environment.ts";

/** Constants under their names in Linux's headers, which the tests compare them with. */
export const LINUX = {
  AF_UNIX: 1,
  SOCK_SEQPACKET: 5,
  SOCK_NONBLOCK: 0x800,
  SOCK_CLOEXEC: 0x80000,
  SOMAXCONN: 4096,
  SOL_SOCKET: 1,
  SO_PEERCRED: 17,
  SCM_RIGHTS: 1,
  MSG_NOSIGNAL: 0x4000,
  MSG_CMSG_CLOEXEC: 0x40000000,
  POLLIN: 1,
  F_OK: 0,
  F_SETFL: 4,
  F_SETOWN: 8,
  F_SETSIG: 10,
  O_RDWR: 2,
  O_NONBLOCK: 0x800,
  O_ASYNC: 0x2000,
  O_CLOEXEC: 0x80000,
  MFD_CLOEXEC: 1,
  PROT_READ: 1,
  PROT_WRITE: 2,
  MAP_PRIVATE: 2,
  MAP_ANONYMOUS: 0x20,
  MAP_NORESERVE: 0x4000,
  RTLD_LAZY: 1,
  RTLD_NODELETE: 0x1000,
  RTLD_DL_LINKMAP: 2,
  PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP: 2,
  LOCK_EX: 2,
  LOCK_NB: 4,
  SIGURG: 23,
  ENOENT: 2,
  EAGAIN: 11,
  ECONNREFUSED: 111,
} as const;

/** Sizes and field offsets in bytes, on 64-bit systems. */
export const LINUX_LAYOUTS = {
  msghdr: { size: 56, fields: { msg_iov: 16, msg_iovlen: 24, msg_control: 32, msg_controllen: 40 } },
  iovec: { size: 16, fields: { iov_base: 0, iov_len: 8 } },
  cmsghdr: { size: 16, fields: { cmsg_len: 0, cmsg_level: 8, cmsg_type: 12 } },
  ucred: { size: 12, fields: { pid: 0, uid: 4 } },
  pollfd: { size: 8, fields: { fd: 0, events: 4, revents: 6 } },
  dirent: { size: 280, fields: { d_name: 19 } },
} as const;

export const LIBC_SYMBOLS = {
  __errno_location: { parameters: [], result: "pointer" },
  strerror: { parameters: ["i32"], result: "pointer" },
  geteuid: { parameters: [], result: "u32" },

  socket: { parameters: ["i32", "i32", "i32"], result: "i32" },
  bind: { parameters: ["i32", "buffer", "u32"], result: "i32" },
  listen: { parameters: ["i32", "i32"], result: "i32" },
  accept4: { parameters: ["i32", "buffer", "buffer", "i32"], result: "i32" },
  connect: { parameters: ["i32", "buffer", "u32"], result: "i32" },
  getsockopt: { parameters: ["i32", "i32", "i32", "buffer", "buffer"], result: "i32" },
  sendmsg: { parameters: ["i32", "buffer", "i32"], result: "i64" },
  recvmsg: { parameters: ["i32", "buffer", "i32"], result: "i64" },
  poll: { parameters: ["buffer", "u64", "i32"], result: "i32" },
  pollAsync: { name: "poll", parameters: ["buffer", "u64", "i32"], result: "i32", nonblocking: true },

  // These two are variadic, which for whole numbers changes nothing on x86-64 and Arm.
  fcntl: { parameters: ["i32", "i32", "i32"], result: "i32" },
  open: { parameters: ["buffer", "i32"], result: "i32" },
  close: { parameters: ["i32"], result: "i32" },
  access: { parameters: ["buffer", "i32"], result: "i32" },
  readlink: { parameters: ["buffer", "buffer", "u64"], result: "i64" },
  opendir: { parameters: ["buffer"], result: "pointer" },
  readdir: { parameters: ["pointer"], result: "pointer" },
  closedir: { parameters: ["pointer"], result: "i32" },
  memfd_create: { parameters: ["buffer", "u32"], result: "i32" },
  pread: { parameters: ["i32", "buffer", "u64", "i64"], result: "i64" },
  pwrite: { parameters: ["i32", "buffer", "u64", "i64"], result: "i64" },
  ftruncate: { parameters: ["i32", "i64"], result: "i32" },
  mmap: { parameters: ["u64", "u64", "i32", "i32", "i32", "i64"], result: "u64" },
  munmap: { parameters: ["u64", "u64"], result: "i32" },
  get_phys_pages: { parameters: [], result: "i64" },
  getpagesize: { parameters: [], result: "i32" },
  flock: { parameters: ["i32", "i32"], result: "i32" },
} as const;

type Libc = Deno.DynamicLibrary<typeof LIBC_SYMBOLS>["symbols"];

let opened: { symbols: Libc; errno: Int32Array } | undefined;

export function libc(): Libc {
  if (opened !== undefined) return opened.symbols;
  const { symbols } = Deno.dlopen(LIBC.linux!, LIBC_SYMBOLS);
  // A view, since another call to ask for it could overwrite it.
  opened = { symbols, errno: new Int32Array(Deno.UnsafePointerView.getArrayBuffer(symbols.__errno_location()!, 4)) };
  return symbols;
}

/** Of the call that has just failed. */
export function errno(): number {
  return opened!.errno[0];
}

/** Returns a call's result, or throws if that says it failed. */
export function checked(call: string, result: number | bigint): number {
  if (result >= 0) return Number(result);
  const code = errno();
  throw new Error(`${call} failed: ${Deno.UnsafePointerView.getCString(libc().strerror(code)!)} (errno ${code})`);
}
