// Where the CUDA libraries may be. Nothing here lists a directory, since that would need --allow-read.

export interface Host {
  readonly windows: boolean;
  variable(name: string): string | undefined;
}

/** A place to look. `*` in the pattern stands for a Python version, which `paths` spells out. */
export interface Candidate {
  readonly pattern: string;
  readonly paths: readonly string[];
}

/** One of CUDA's libraries: its files, newest first, and its folder in the wheels from before CUDA 13. */
export interface Library {
  readonly files: readonly { readonly major: number; readonly linux: string; readonly windows: string }[];
  readonly wheel: string;
}

const CUDART: Library = {
  wheel: "cuda_runtime",
  files: [
    { major: 13, linux: "libcudart.so.13", windows: "cudart64_13.dll" },
    { major: 12, linux: "libcudart.so.12", windows: "cudart64_12.dll" },
    { major: 11, linux: "libcudart.so.11.0", windows: "cudart64_110.dll" },
  ],
};

export const NVRTC: Library = {
  wheel: "cuda_nvrtc",
  files: [
    { major: 13, linux: "libnvrtc.so.13", windows: "nvrtc64_130_0.dll" },
    { major: 12, linux: "libnvrtc.so.12", windows: "nvrtc64_120_0.dll" },
    { major: 11, linux: "libnvrtc.so.11.2", windows: "nvrtc64_112_0.dll" },
  ],
};

const PYTHONS = [16, 15, 14, 13, 12, 11, 10, 9, 8];

export function driverPaths(host: Host): string[] {
  return host.windows ? ["nvcuda.dll"] : ["libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1"];
}

/** Candidates for a library no newer than `newestMajor`: places the user named first, and in each the newest first. */
export function runtimeCandidates(host: Host, newestMajor: number, library = CUDART): Candidate[] {
  const places = host.windows ? windowsPlaces(host, library) : linuxPlaces(host, library);
  return candidatesIn(places, host, newestMajor, library);
}

function candidatesIn(places: Place[], host: Host, newestMajor: number, { files }: Library): Candidate[] {
  const usable = files.filter(({ major }) => major <= newestMajor);
  const patterns = places.flatMap((place) =>
    usable.flatMap((file) => place(file.major).map((dir) => dir + file[host.windows ? "windows" : "linux"]))
  );
  return [...new Set(patterns)].map((pattern) => ({
    pattern,
    paths: pattern.includes("*") ? PYTHONS.map((minor) => pattern.replace("*", `${minor}`)) : [pattern],
  }));
}

/** What a path from the user may mean: the library itself, its folder, or a toolkit's root. */
export function givenCandidates(host: Host, path: string, library = CUDART): Candidate[] {
  if (/\.(dll|so[.\d]*)$/i.test(path)) return [{ pattern: path, paths: [path] }];
  const folders = host.windows ? [`${path}\\`, ...windowsToolkit(path)] : [`${path}/`, ...linuxToolkit(path)];
  return candidatesIn([() => folders], host, Infinity, library);
}

/** With its last slash, or "" for a name that is left to the system's loader. */
export function folderOf(path: string): string {
  return path.replace(/[^\\/]*$/, "");
}

/** Candidates in the folder of another library, if that was found by its path. */
export function besideCandidates(host: Host, other: string, newestMajor: number, library: Library): Candidate[] {
  const folder = folderOf(other);
  return folder === "" ? [] : candidatesIn([() => [folder]], host, newestMajor, library);
}

/** The folders of one installation, for a major version. "" leaves the search to the system's loader. */
type Place = (major: number) => string[];

function values(host: Host, ...names: string[]): string[] {
  return names.flatMap((name) => host.variable(name) ?? []).map((path) => path.replace(/[\\/]+$/, ""));
}

function linuxToolkit(root: string): string[] {
  return [`${root}/lib64/`, `${root}/lib/`];
}

function windowsToolkit(root: string): string[] {
  return [`${root}\\bin\\x64\\`, `${root}\\bin\\`];
}

function minorVersions(major: number): string[] {
  return major === 11 ? ["11.8"] : [9, 8, 7, 6, 5, 4, 3, 2, 1, 0].map((minor) => `${major}.${minor}`);
}

function linuxPlaces(host: Host, { wheel }: Library): Place[] {
  const wheels = (prefix: string, packages = "site-packages"): Place => (major) => [
    `${prefix}/lib/python3.*/${packages}/nvidia/${major >= 13 ? `cu${major}` : wheel}/lib/`,
  ];
  const onPath = (host.variable("PATH") ?? "").split(":").filter((dir) => /^\/.+\/bin\/?$/.test(dir))
    .map((dir) => dir.replace(/\/bin\/?$/, ""));
  return [
    ...values(host, "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX").map((root): Place => () => linuxToolkit(root)),
    ...values(host, "VIRTUAL_ENV", "CONDA_PREFIX").map((prefix) => wheels(prefix)),
    () => [""],
    (major) => ["/usr/local/cuda/lib64/", `/usr/local/cuda-${major}/lib64/`, "/opt/cuda/lib64/"],
    (major) => minorVersions(major).map((version) => `/usr/local/cuda-${version}/lib64/`),
    ...[...values(host, "HOME").map((home) => `${home}/.local`), ...onPath].map((prefix) => wheels(prefix)),
    wheels("/usr/local", "dist-packages"),
  ];
}

function windowsPlaces(host: Host, { wheel }: Library): Place[] {
  const wheels = (packages: string): Place => (major) => [
    `${packages}\\nvidia\\${major >= 13 ? `cu${major}\\bin\\x86_64` : `${wheel}\\bin`}\\`,
  ];
  const roots = [
    ...values(host, "CUDA_PATH", "CUDA_HOME"),
    ...values(host, "CONDA_PREFIX").map((p) => `${p}\\Library`),
  ];
  return [
    ...roots.map((root): Place => () => windowsToolkit(root)),
    ...values(host, "VIRTUAL_ENV", "CONDA_PREFIX").map((prefix) => wheels(`${prefix}\\Lib\\site-packages`)),
    () => [""],
    ...values(host, "ProgramFiles").map((programs): Place => (major) =>
      minorVersions(major).flatMap((v) => windowsToolkit(`${programs}\\NVIDIA GPU Computing Toolkit\\CUDA\\v${v}`))
    ),
    ...values(host, "LOCALAPPDATA").map((dir) => wheels(`${dir}\\Programs\\Python\\Python3*\\Lib\\site-packages`)),
    ...values(host, "APPDATA").map((dir) => wheels(`${dir}\\Python\\Python3*\\site-packages`)),
  ];
}
