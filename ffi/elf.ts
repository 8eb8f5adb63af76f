// Finds where a loaded library keeps the address of a function that it imports, on 64-bit Linux.

/** Constants and layouts under their names in elf.h and link.h, which the tests compare them with. */
export const ELF = { DT_NULL: 0, DT_PLTRELSZ: 2, DT_STRTAB: 5, DT_SYMTAB: 6, DT_JMPREL: 23 } as const;
export const ELF_LAYOUTS = {
  Elf64_Dyn: { size: 16, fields: { d_tag: 0, d_un: 8 } },
  Elf64_Rela: { size: 24, fields: { r_offset: 0, r_info: 8 } },
  Elf64_Sym: { size: 24, fields: { st_name: 0 } },
  link_map: { size: 40, fields: { l_addr: 0, l_ld: 16 } },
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
