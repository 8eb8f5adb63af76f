// What 64-bit Linux's loader reads and keeps: shared libraries, and its list of those that are loaded.

/** Constants and layouts under their names in elf.h and link.h, which the tests compare them with. */
export const ELF = {
  ET_DYN: 3,
  EM_X86_64: 62,
  EM_AARCH64: 183,
  EV_CURRENT: 1,
  PT_LOAD: 1,
  PT_DYNAMIC: 2,
  PT_GNU_STACK: 0x6474e551,
  PF_W: 2,
  PF_R: 4,
  DT_NULL: 0,
  DT_NEEDED: 1,
  DT_PLTRELSZ: 2,
  DT_STRTAB: 5,
  DT_SYMTAB: 6,
  DT_JMPREL: 23,
  DT_PREINIT_ARRAY: 32,
  DT_PREINIT_ARRAYSZ: 33,
} as const;
export const ELF_LAYOUTS = {
  Elf64_Ehdr: {
    size: 64,
    fields: { e_type: 16, e_machine: 18, e_version: 20, e_phoff: 32, e_phentsize: 54, e_phnum: 56 },
  },
  Elf64_Phdr: {
    size: 56,
    fields: { p_type: 0, p_flags: 4, p_offset: 8, p_vaddr: 16, p_filesz: 32, p_memsz: 40, p_align: 48 },
  },
  Elf64_Dyn: { size: 16, fields: { d_tag: 0, d_un: 8 } },
  Elf64_Rela: { size: 24, fields: { r_offset: 0, r_info: 8 } },
  Elf64_Sym: { size: 24, fields: { st_name: 0 } },
  link_map: { size: 40, fields: { l_addr: 0, l_name: 8, l_ld: 16, l_next: 24 } },
} as const;

const { Elf64_Dyn, Elf64_Rela, Elf64_Sym, link_map } = ELF_LAYOUTS;

function at(address: bigint): Deno.UnsafePointerView {
  return new Deno.UnsafePointerView(Deno.UnsafePointer.create(address)!);
}

/** The dynamic section, by tag. The loader has made its addresses absolute. */
function dynamicSection(address: bigint): Map<number, bigint> {
  const section = at(address);
  const values = new Map<number, bigint>();
  for (let entry = 0;; entry += Elf64_Dyn.size) {
    const tag = Number(section.getBigUint64(entry + Elf64_Dyn.fields.d_tag));
    if (tag === ELF.DT_NULL) return values;
    values.set(tag, section.getBigUint64(entry + Elf64_Dyn.fields.d_un));
  }
}

/** The `link_map` of a library that is loaded, or is being. The list begins with the program's. */
export function loadedLibrary(program: bigint, path: string): bigint {
  const { l_name, l_next } = link_map.fields;
  let library = program;
  while (at(at(library).getBigUint64(l_name)).getCString() !== path) library = at(library).getBigUint64(l_next);
  return library;
}

/** The address of a function's slot in the global offset table, if the library calls it. `library` is its `link_map`. */
export function importSlot(library: bigint, name: string): bigint | undefined {
  const dynamic = dynamicSection(at(library).getBigUint64(link_map.fields.l_ld));
  const table = (tag: number) => at(dynamic.get(tag)!);
  for (let entry = 0; entry < (dynamic.get(ELF.DT_PLTRELSZ) ?? 0); entry += Elf64_Rela.size) {
    const relocation = (field: number) => table(ELF.DT_JMPREL).getBigUint64(entry + field);
    const symbol = Number(relocation(Elf64_Rela.fields.r_info) >> 32n);
    const nameOffset = table(ELF.DT_SYMTAB).getUint32(symbol * Elf64_Sym.size + Elf64_Sym.fields.st_name);
    if (table(ELF.DT_STRTAB).getCString(nameOffset) !== name) continue;
    return at(library).getBigUint64(link_map.fields.l_addr) + relocation(Elf64_Rela.fields.r_offset);
  }
}
