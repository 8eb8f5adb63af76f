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

const RUNTIMES = [
  { major: 13, linux: "libcudart.so.13", windows: "cudart64_13.dll" },
  { major: 12, linux: "libcudart.so.12", windows: "cudart64_12.dll" },
  { major: 11, linux: "libcudart.so.11.0", windows: "cudart64_110.dll" },
];
const PYTHONS = [16, 15, 14, 13, 12, 11, 10, 9, 8];

export function driverPaths(host: Host): string[] {
  return host.windows ? ["nvcuda.dll"] : ["libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1"];
}

/** Candidates for a runtime no newer than `newestMajor`: places the user named first, and in each the newest first. */
export function runtimeCandidates(host: Host, newestMajor: number): Candidate[] {
  const runtimes = RUNTIMES.filter(({ major }) => major <= newestMajor);
  const patterns = (host.windows ? windowsPlaces(host) : linuxPlaces(host)).flatMap((place) =>
    runtimes.flatMap((runtime) => place(runtime.major).map((dir) => dir + runtime[host.windows ? "windows" : "linux"]))
  );
  return [...new Set(patterns)].map((pattern) => ({
    pattern,
    paths: pattern.includes("*") ? PYTHONS.map((minor) => pattern.replace("*", `${minor}`)) : [pattern],
  }));
}

/** What a path from the user may mean: the library itself, its folder, or a toolkit's root. */
export function givenCandidates(host: Host, path: string): Candidate[] {
  if (/\.(dll|so[.\d]*)$/i.test(path)) return [{ pattern: path, paths: [path] }];
  const folders = host.windows ? [`${path}\\`, ...windowsToolkit(path)] : [`${path}/`, ...linuxToolkit(path)];
  return RUNTIMES.flatMap((runtime) => folders.map((dir) => dir + runtime[host.windows ? "windows" : "linux"]))
    .map((pattern) => ({ pattern, paths: [pattern] }));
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

function linuxPlaces(host: Host): Place[] {
  const wheels = (prefix: string, packages = "site-packages"): Place => (major) => [
    `${prefix}/lib/python3.*/${packages}/nvidia/${major >= 13 ? `cu${major}` : "cuda_runtime"}/lib/`,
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

function windowsPlaces(host: Host): Place[] {
  const wheels = (packages: string): Place => (major) => [
    `${packages}\\nvidia\\${major >= 13 ? `cu${major}\\bin\\x86_64` : "cuda_runtime\\bin"}\\`,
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
