// The sockets that pass a descriptor on. Any file stands in for the GPU's memory, so none of this needs CUDA.
import assert from "node:assert/strict";
import { fileURLToPath } from "node:url";
import { cString } from "../../ffi/c_string.ts";
import { libc, LINUX } from "../../ffi/libc.ts";
import { descriptors, readLink } from "../../ffi/proc.ts";
import { UnixSocket } from "../../ffi/unix_socket.ts";
import { MOST_SILENT, Server } from "../../src/device/sharing/server.ts";
import { SocketExchange } from "../../src/device/sharing/socket_exchange.ts";
import { newToken, socketName } from "../../src/device/sharing/token.ts";
import { ROOT, runProgram, testUnless } from "../support/contract.ts";
import { eventually, NOT_LINUX } from "../support/processes.ts";

const TERMS = { gpu: "ab", pageBytes: 8, offset: 1, byteLength: 2, readOnly: true };
const FILE = Deno.realPathSync(fileURLToPath(new URL("LICENSE", ROOT)));
const openFile = () => libc().open(cString(FILE), 0);
const listedSockets = () => Deno.readTextFileSync("/proc/net/unix").split("\n");

/** Other tests share the process, so only this kind of socket and this file count. CUDA has such a socket too. */
function stillOpen() {
  const ours = listedSockets().map((line) => line.split(/ +/)).filter((fields) =>
    Number(fields[4]) === LINUX.SOCK_SEQPACKET
  );
  const links = [FILE, ...ours.map((fields) => `socket:[${fields[6]}]`)];
  return descriptors().filter((descriptor) => links.includes(readLink(`/proc/self/fd/${descriptor}`)));
}

function handshakeTest(name, body, reason = NOT_LINUX) {
  testUnless(reason, name, async () => {
    const before = new Set(stillOpen());
    const exchange = new SocketExchange();
    const publish = (describe = openFile) => {
      const token = newToken("memory", exchange.owner);
      return { token, [Symbol.dispose]: exchange.publish(token, { terms: TERMS, describe }) };
    };
    await body(exchange, publish);
    await eventually(() => stillOpen().every((descriptor) => before.has(descriptor)));
  });
}

async function assertClaims(exchange, token) {
  const { terms, descriptor } = await exchange.claim(token);
  assert.deepEqual([terms, readLink(`/proc/self/fd/${descriptor}`)], [{ version: 1, ...TERMS }, FILE]);
  libc().close(descriptor);
}

async function replyTo(token, message) {
  using socket = UnixSocket.connect(socketName(token));
  let reply;
  socket.send(message);
  await eventually(() => reply = socket.receive({ expected: true }));
  return reply;
}

handshakeTest("Many at once get the descriptor and the terms", async (exchange, publish) => {
  using first = publish();
  using second = publish();
  await Promise.all(Array.from({ length: 100 }, (_, i) => assertClaims(exchange, (i % 2 ? first : second).token)));
});

handshakeTest("The socket's name, which anyone can list, opens nothing", async (_exchange, publish) => {
  using offer = publish();
  using other = publish();
  const { token } = offer;
  const name = socketName(token);
  const listed = Deno.readTextFileSync("/proc/net/unix");
  assert.deepEqual([listed.includes(`@${name}`), listed.includes(token.text.slice(-16))], [true, false]);
  for (const text of [name, other.token.text, token.text.slice(0, -1), `${token.text}0`, "x".repeat(1024)]) {
    assert.deepEqual(await replyTo(token, { text }), { text: "", descriptor: undefined });
  }
  const unwanted = openFile();
  assert.equal((await replyTo(token, { text: "Have this", descriptor: unwanted })).text, "");
  libc().close(unwanted);
});

handshakeTest("Peers that connect and say nothing hold up no one, and are not kept", async (exchange, publish) => {
  using offer = publish();
  const silent = Array.from({ length: 3 * MOST_SILENT }, () => UnixSocket.connect(socketName(offer.token)));
  await assertClaims(exchange, offer.token);
  assert.equal(listedSockets().filter((line) => line.endsWith(socketName(offer.token))).length, 1 + MOST_SILENT);
  for (const socket of silent) socket.close();
});

handshakeTest("A peer that says nothing is dropped in time", async () => {
  const server = new Server(20);
  const token = newToken("memory", "1");
  const listener = server.publish(token);
  using silent = UnixSocket.connect(socketName(token));
  await eventually(() => silent.receive()?.text === "");
  server.withdraw(listener);
});

handshakeTest("An event's holders are kept for as long as they like, however many they are", async () => {
  const exchange = new SocketExchange(undefined, 10);
  const token = newToken("event", exchange.owner);
  const published = exchange.publishEvent(token, 1n);
  const holds = Array.from({ length: 2 * MOST_SILENT }, () => exchange.hold(token));
  let unheld = 0;
  published.withdraw();
  published.whenUnheld(() => unheld++);
  assert.throws(() => exchange.hold(token), { name: "NotFound" });
  for (const hold of holds.slice(1)) hold.release();
  await new Promise((resolve) => setTimeout(resolve, 50));
  assert.equal(unheld, 0);
  holds[0].release();
  await eventually(() => unheld === 1);
});

handshakeTest("A holder that the owner has no descriptor to accept still counts", async (exchange) => {
  const token = newToken("event", exchange.owner);
  const published = exchange.publishEvent(token, 1n);
  const hold = exchange.hold(token);
  const { accept4 } = libc();
  let unheld = 0;
  published.withdraw();
  libc().accept4 = () => -1;
  try {
    published.whenUnheld(() => unheld++);
  } finally {
    libc().accept4 = accept4;
  }
  assert.equal(unheld, 0);
  hold.release();
  await eventually(() => unheld === 1);
});

handshakeTest("An event opens if its owner has no socket for holders", (exchange) => {
  const token = newToken("event", exchange.owner);
  using _owner = UnixSocket.listen(socketName(token));
  const hold = exchange.hold(token);
  assert.equal(hold.sameProcess, true);
  hold.release();
});

handshakeTest("A peer that goes before its answer harms no one", async (exchange, publish) => {
  using offer = publish();
  {
    using hasty = UnixSocket.connect(socketName(offer.token));
    hasty.send({ text: offer.token.text });
  }
  await assertClaims(exchange, offer.token);
});

handshakeTest("A failure of the owner's driver reaches the opener", async (exchange, publish) => {
  using offer = publish(() => assert.fail("The GPU has faulted"));
  await assert.rejects(exchange.claim(offer.token), /could not pass the memory on: The GPU has faulted/);
});

handshakeTest("An owner that does not answer is given up on, with the likely cause", async () => {
  const token = newToken("memory", "1");
  using _deaf = UnixSocket.listen(socketName(token));
  await assert.rejects(new SocketExchange(undefined, 20).claim(token), { name: "TimedOut", message: /event loop/ });
});

handshakeTest("Another user is refused by both sides", async (_exchange, publish) => {
  using offer = publish();
  const { stdout, stderr } = await runProgram(`
    import { UnixSocket } from "ROOT/ffi/unix_socket.ts";
    import { SocketExchange } from "ROOT/src/device/sharing/socket_exchange.ts";
    const token = ${JSON.stringify(offer.token)};
    Deno.dlopen("libc.so.6", { seteuid: { parameters: ["u32"], result: "i32" } }).symbols.seteuid(65534);
    console.log(await new SocketExchange().claim(token).catch(String));
    const socket = UnixSocket.connect("${socketName(offer.token)}");
    socket.send({ text: token.text });
    await socket.wait(10_000);
    console.log(JSON.stringify(socket.receive({ expected: true })));`);
  assert.equal(
    stdout,
    `PermissionDenied: The token is user 0's, and this process runs as user 65534\n{"text":""}\n`,
    stderr,
  );
}, NOT_LINUX || (Deno.uid() !== 0 && "only root can become another user"));

Deno.test("Elsewhere than on Linux, the error says so", () => {
  assert.throws(() => new SocketExchange().checkAvailable("windows"), {
    name: "NotSupported",
    message: /Linux, not windows/,
  });
});
