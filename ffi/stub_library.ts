// A shared library with no code, by which another can be changed between its loading and its constructors.
import { cString } from "./c_string.ts";
import { ELF, ELF_LAYOUTS } from "./elf.ts";

const { Elf64_Dyn, Elf64_Ehdr, Elf64_Phdr, Elf64_Sym } = ELF_LAYOUTS;

/** 64 bits, little-endian, version 1. */
const IDENTITY = "\x7fELF\x02\x01\x01";
/** The largest that Arm has. */
const PAGE_BYTES = 65536;

// Where each part lies, in the file and in memory.
const SEGMENTS = Elf64_Ehdr.size;
const DYNAMIC = SEGMENTS + 3 * Elf64_Phdr.size;
const SYMBOLS = DYNAMIC + 6 * Elf64_Dyn.size;
const PREINIT = SYMBOLS + Elf64_Sym.size;
const STRINGS = PREINIT + 8;

/** A library that needs the one at `path`. glibc calls its `preinit` function when both are mapped, and neither has run. */
export function stubLibrary(path: string, preinit: bigint): Uint8Array<ArrayBuffer> {
  const name = cString(path);
  const image = new Uint8Array(STRINGS + name.length);
  const fields = new DataView(image.buffer);
  const set64 = (at: number, value: number | bigint) => fields.setBigUint64(at, BigInt(value), true);
  const segments = [
    { type: ELF.PT_LOAD, start: 0, end: image.length },
    { type: ELF.PT_DYNAMIC, start: DYNAMIC, end: SYMBOLS },
    // Without this the loader would make every thread's stack executable.
    { type: ELF.PT_GNU_STACK, start: 0, end: 0 },
  ];
  const dynamic = [
    [ELF.DT_NEEDED, 0],
    [ELF.DT_STRTAB, STRINGS],
    [ELF.DT_SYMTAB, SYMBOLS],
    [ELF.DT_PREINIT_ARRAY, PREINIT],
    [ELF.DT_PREINIT_ARRAYSZ, 8],
    [ELF.DT_NULL, 0],
  ];

  const { e_type, e_machine, e_version, e_phoff, e_phentsize, e_phnum } = Elf64_Ehdr.fields;
  image.set(cString(IDENTITY));
  fields.setUint16(e_type, ELF.ET_DYN, true);
  fields.setUint16(e_machine, Deno.build.arch === "aarch64" ? ELF.EM_AARCH64 : ELF.EM_X86_64, true);
  fields.setUint32(e_version, ELF.EV_CURRENT, true);
  set64(e_phoff, SEGMENTS);
  fields.setUint16(e_phentsize, Elf64_Phdr.size, true);
  fields.setUint16(e_phnum, segments.length, true);

  const { p_type, p_flags, p_offset, p_vaddr, p_filesz, p_memsz, p_align } = Elf64_Phdr.fields;
  segments.forEach(({ type, start, end }, i) => {
    const at = SEGMENTS + i * Elf64_Phdr.size;
    fields.setUint32(at + p_type, type, true);
    fields.setUint32(at + p_flags, ELF.PF_R | ELF.PF_W, true);
    for (const field of [p_offset, p_vaddr]) set64(at + field, start);
    for (const field of [p_filesz, p_memsz]) set64(at + field, end - start);
    set64(at + p_align, PAGE_BYTES);
  });

  dynamic.forEach(([tag, value], i) => {
    const at = DYNAMIC + i * Elf64_Dyn.size;
    set64(at + Elf64_Dyn.fields.d_tag, tag);
    set64(at + Elf64_Dyn.fields.d_un, value);
  });
  set64(PREINIT, preinit);
  image.set(name, STRINGS);
  return image;
}
