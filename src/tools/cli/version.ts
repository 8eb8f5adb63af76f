/** As in deno.json, which a packed copy does not have. A test keeps the two equal. */
export const VERSION = "0.3.0";
