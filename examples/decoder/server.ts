// The HTTP routes. They use node:http because Deno.serve, as of 2.9.6, does not abort `request.signal` for a client
// that leaves after sending more than about 1 KiB, so a long prompt would keep its memory to the end.
import { once } from "node:events";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import type { Device } from "@gpupool/cuda";
import { CONTENT_TYPE, formatMetrics } from "./metrics.ts";
import { Refusal } from "./refusal.ts";
import { type Incoming, readJob } from "./request.ts";
import { Service, type ServiceOptions } from "./service.ts";

const TEXT = "text/plain; charset=utf-8";

export interface DecoderServer extends AsyncDisposable {
  readonly url: string;
  readonly service: Service;
}

interface Route {
  readonly method: string;
  readonly type: string;
  answer(service: Service, incoming: Incoming): string | Promise<string>;
}

const ROUTES: ReadonlyMap<string, Route> = new Map<string, Route>([
  ["/generate", { method: "POST", type: "application/json", answer: generate }],
  ["/sleep", { method: "POST", type: TEXT, answer: (service) => service.sleep().then(() => "Asleep\n") }],
  ["/wake", { method: "POST", type: TEXT, answer: (service) => service.wake().then(() => "Awake\n") }],
  ["/metrics", { method: "GET", type: CONTENT_TYPE, answer: formatMetrics }],
]);

async function generate(service: Service, incoming: Incoming): Promise<string> {
  return `${JSON.stringify(await service.complete(await readJob(incoming)))}\n`;
}

/** Listens on 127.0.0.1, by default on any free port. There is no authentication: a tenant is whoever it says it is. */
export async function serveDecoder(device: Device, options: ServiceOptions, port = 0): Promise<DecoderServer> {
  using starting = new DisposableStack();
  const service = starting.use(await Service.open(device, options));
  const unanswered = new Set<ServerResponse>();
  const server = createServer((request, response) => {
    unanswered.add(response.on("close", () => unanswered.delete(response)));
    handle(service, request, response);
  });
  await once(server.listen(port, "127.0.0.1"), "listening");
  const owned = starting.move();
  return {
    url: `http://127.0.0.1:${(server.address() as AddressInfo).port}`,
    service,
    async [Symbol.asyncDispose](): Promise<void> {
      const closed = once(server.close(), "close");
      for (const response of unanswered) await once(response, "close");
      // Closing would wait for a connection that has not sent a request yet, and clients open spare ones.
      server.closeAllConnections();
      await closed;
      // An abandoned request has no connection to wait for, and may be in its last step.
      await Promise.allSettled(service.inFlight);
      owned.dispose();
    },
  };
}

async function handle(service: Service, request: IncomingMessage, response: ServerResponse): Promise<void> {
  const [path] = request.url!.split("?");
  const query = new URLSearchParams(request.url!.slice(path.length));
  const left = new AbortController();
  const { signal } = left;
  response.on("close", () => left.abort());
  function reply(status: number, type: string, body: string): void {
    response.writeHead(status, { "content-type": type }).end(body);
  }

  try {
    const route = ROUTES.get(path);
    if (route === undefined) throw new Refusal(404, `There is no route ${path}, only ${[...ROUTES.keys()].join(", ")}`);
    if (request.method !== route.method) {
      response.setHeader("allow", route.method);
      throw new Refusal(405, `${path} takes ${route.method}, not ${request.method}`);
    }
    reply(200, route.type, await route.answer(service, { query, body: request, signal }));
  } catch (error) {
    // The client has left, while it waited or in the middle of its prompt.
    if (signal.aborted || error === request.errored) return;
    if (error instanceof Refusal) return reply(error.status, TEXT, `${error.message}\n`);
    console.error(error);
    reply(500, TEXT, "The server has failed: see its log\n");
  }
}
