// Names the files that are easily taken for a recording, and says how to get one instead.
import { RecordingError } from "../analysis/recording.ts";

export const RECORD_A_TRACE = "Record with torch.profiler.profile(profile_memory=True), and save with " +
  "export_chrome_trace()";

const HTML = /^\s*<(!doctype html|html)\b/i;

/** A kind of file, whose start matches all of the `signs`. */
interface Kind {
  readonly signs: RegExp[];
  readonly complaint: string;
}

/** The first that fits is taken. */
const KINDS: Kind[] = [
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

/** These signs may also be among a log's other output, so they count only in a file that is no log. */
const NOT_LOGS: Kind[] = [
  {
    signs: [/\0/],
    complaint: "It is not UTF-8 text: it has NUL bytes, as UTF-16 and binary files do. If it is text, save it as UTF-8",
  },
  {
    // The banner, which not every level of logging writes, or a message's [thread][time][level].
    signs: [/----- RMM LOG |^\[ *\d+\]\[\d\d:\d\d:\d\d:\d{6}\]\[[a-z]+ *\] /m],
    complaint: "It is RMM's debug log (rmm_log.txt), which holds messages and not each allocation. Record those with " +
      'rmm.reinitialize(logging=True, log_file_name="run.csv"), or in C++ with logging_resource_adaptor',
  },
  { signs: [/^Event Type,Device ID/m], complaint: "It is in the format that RMM dropped in 2020" },
];

/** `head` is the start of a file. */
export function refuseRelatedFile(head: string, kinds = KINDS): void {
  const kind = kinds.find(({ signs }) => signs.every((sign) => sign.test(head)));
  if (kind !== undefined) throw new RecordingError(kind.complaint);
}

/** Refuses a file that could not be read as a log: by its kind if that is known, or else with `reason`. */
export function refuseAsLog(head: string, reason: string): never {
  refuseRelatedFile(head, NOT_LOGS);
  throw new RecordingError(reason);
}
