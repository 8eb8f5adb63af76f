// Prints how many test files may run at once. Tests on a GPU fill it and measure what is free, so they take turns.
import { deviceCount } from "../../mod.ts";

console.log(String(deviceCount() > 0 ? 1 : navigator.hardwareConcurrency));
