import { RecordingError } from "../analysis/recording.ts";

/** Awaits a parser's `import()`. Each is loaded only for a file that needs it, so that all else works offline. */
export function loadPackage<T>(toRead: string, name: string, loading: Promise<T>): Promise<T> {
  return loading.catch((error: Error) => {
    throw new RecordingError(`Reading ${toRead} needs the npm package ${name}, which did not load: ${error.message}`);
  });
}
