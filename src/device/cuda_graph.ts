// Edits a CUDA graph after its capture.
import { C } from "../../ffi/constants.ts";
import type { Cuda } from "../../ffi/load.ts";
import { driverError, runtimeError } from "../../ffi/status.ts";
import type { Handle } from "./driver.ts";

function check({ driver }: Cuda, call: string, status: number): void {
  if (status !== 0) throw driverError(driver, call, status);
}

/** The nodes that a capturing stream's next work would depend on. */
export function latestNodes(cuda: Cuda, stream: Handle): Handle[] {
  const [status, nodes, count] = Array.from({ length: 3 }, () => new BigUint64Array(1));
  check(
    cuda,
    "cuStreamGetCaptureInfo",
    cuda.driver.cuStreamGetCaptureInfo_v2(stream, status, null, null, nodes, count),
  );
  if (count[0] === 0n) return [];
  const view = new Deno.UnsafePointerView(Deno.UnsafePointer.create(nodes[0])!);
  return Array.from({ length: Number(count[0]) }, (_, i) => view.getBigUint64(8 * i));
}

function edgesOf(cuda: Cuda, graph: Handle): { from: Handle; to: Handle }[] {
  const { cuGraphGetEdges, cuGraphGetEdges_v2 } = cuda.driver;
  const count = new BigUint64Array(1);
  // The first version refuses a graph whose edges carry data, as cuBLAS's may. That is 8 bytes for each.
  const ask = (...[from, to, data]: (BigUint64Array<ArrayBuffer> | null)[]) =>
    cuGraphGetEdges_v2?.(graph, from, to, data, count) ?? cuGraphGetEdges(graph, from, to, count);
  check(cuda, "cuGraphGetEdges", ask(null, null, null));
  const [from, to, data] = Array.from({ length: 3 }, () => new BigUint64Array(Number(count[0])));
  if (from.length > 0) check(cuda, "cuGraphGetEdges", ask(from, to, data));
  return Array.from(from, (node, i) => ({ from: node, to: to[i] }));
}

/** Adds a copy after some nodes, and before all the later work that follows them. */
export function addCopy(
  cuda: Cuda,
  graph: Handle,
  after: readonly Handle[],
  to: number,
  from: number,
  bytes: number,
): void {
  const edges = edgesOf(cuda, graph);
  const edgesInto = Map.groupBy(edges, (edge) => edge.to);
  const earlier = new Set(after);
  for (const node of earlier) for (const edge of edgesInto.get(node) ?? []) earlier.add(edge.from);
  const later = new Set(edges.filter((edge) => after.includes(edge.from) && !earlier.has(edge.to)).map(({ to }) => to));

  const copy = new BigUint64Array(1);
  const [target, source, length, count] = [to, from, bytes, after.length].map(BigInt);
  const { runtime, driver } = cuda;
  const nodes = BigUint64Array.from(after);
  const status = runtime.cudaGraphAddMemcpyNode1D(
    copy,
    graph,
    nodes,
    count,
    target,
    source,
    length,
    C.cudaMemcpyDefault,
  );
  if (status !== 0) throw runtimeError(runtime, "cudaGraphAddMemcpyNode1D", status);
  for (const node of later) {
    check(cuda, "cuGraphAddDependencies", driver.cuGraphAddDependencies(graph, copy, BigUint64Array.of(node), 1n));
  }
}
