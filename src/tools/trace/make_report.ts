import { type Analysis, analyze } from "../analysis/analysis.ts";
import type { Recording } from "../analysis/recording.ts";
import type { PageData } from "../report/data.ts";
import { renderReport } from "../report/render.ts";
import { fitOnExpandable } from "./fit.ts";

/** A recording's page, and the conclusions that it shows. */
export interface Report extends Analysis, Pick<PageData, "notes" | "fit"> {
  readonly html: string;
}

export function makeReport(recording: Recording, title: string): Report {
  const analysis = analyze(recording);
  const { notes } = recording;
  const fit = fitOnExpandable(recording, analysis);
  return { ...analysis, notes, fit, html: renderReport(analysis, { title, notes, fit }) };
}
