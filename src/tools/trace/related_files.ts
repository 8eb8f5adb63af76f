// Names the files that are easily taken for a recording, and says how to get one instead.
import { RecordingError } from "../analysis/recording.ts";

export const RECORD_A_TRACE = "Record with torch.profiler.profile(profile_memory=True), and save with " +
  "export_chrome_trace()";

const HTML = /^\s*<(!doctype html|html)\b/i;

/** Each kind, and the patterns that the start of such a file all matches. The first kind that fits is taken. */
const KINDS: { signs: RegExp[]; complaint: string }[] = [
  {
    // deno-lint-ignore no-control-regex
    signs: [/^PK[\x00-\x07]/],
    complaint:
      "It is a zip archive, such as a workbook or a torch.save() file. Save it as CSV, or use _dump_snapshot()",
  },
  {
    // [times, sizes by category], or in the raw form a list of [time, action, bytes, category].
    signs: [/^\s*\[\s*(\[\s*)?(-?\d|\]\s*,)/, /^[\s\d[\],.e+-]*$/],
    complaint: "It is a timeline from PyTorch's export_memory_timeline(), which has sizes by category but no " +
      `addresses. ${RECORD_A_TRACE}`,
  },
  {
    signs: [HTML, /<title>GPU Memory Timeline HTML</],
    complaint: `It is a page from PyTorch's export_memory_timeline(), which holds only a picture. ${RECORD_A_TRACE}`,
  },
  {
    signs: [HTML, /MemoryViz\.js/],
    complaint: "It is a page from PyTorch's memory viewer. Give the snapshot that it was made from, as " +
      "torch.cuda.memory._dump_snapshot() saves it",
  },
  {
    signs: [HTML, /default-src 'none'/, /<title>GPU memory</],
    complaint:
      "It is a report that gpupool wrote. Open it in a browser, or give the recording that it was made from, " +
      "such as a saved pool.snapshot()",
  },
  { signs: [HTML], complaint: "It is a web page. If it shows or links to a recording, download that file itself" },
];

/** `head` is the start of a file. */
export function refuseRelatedFile(head: string): void {
  const kind = KINDS.find(({ signs }) => signs.every((sign) => sign.test(head)));
  if (kind !== undefined) throw new RecordingError(kind.complaint);
}

/** The banner, which not every level of logging writes, or a message's [thread][time][level]. */
const DEBUG_LOG = /----- RMM LOG |^\[ *\d+\]\[\d\d:\d\d:\d\d:\d{6}\]\[[a-z]+ *\] /m;

/** For a file in which no row was found. */
export function refuseDebugLog(head: string): void {
  if (!DEBUG_LOG.test(head)) return;
  throw new RecordingError(
    "It is RMM's debug log (rmm_log.txt), which holds messages and not each allocation. Record those with " +
      'rmm.reinitialize(logging=True, log_file_name="run.csv"), or in C++ with logging_resource_adaptor',
  );
}
