// Replaces entries in another library's tables of functions.
#pragma once

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <span>

namespace torcharena {

// The loader makes such tables read-only once it has filled them, in whole pages.
inline bool is_sealed(uintptr_t page) {
  const auto has_it = [](dl_phdr_info* library, size_t, void* page) -> int {
    for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
      const uintptr_t start = library->dlpi_addr + segment.p_vaddr, size = getpagesize();
      const uintptr_t number = reinterpret_cast<uintptr_t>(page) / size;
      const bool is_inside = start / size <= number && number < (start + segment.p_memsz) / size;
      if (segment.p_type == PT_GNU_RELRO && is_inside) return true;
    }
    return false;
  };
  return dl_iterate_phdr(has_it, reinterpret_cast<void*>(page));
}

// Other threads may be calling through the slot meanwhile.
template <typename Function>
bool overwrite(void** slot, Function* function) {
  const uintptr_t size = getpagesize(), page = reinterpret_cast<uintptr_t>(slot) / size * size;
  const bool was_sealed = is_sealed(page);
  void* start = reinterpret_cast<void*>(page);
  if (was_sealed && mprotect(start, size, PROT_READ | PROT_WRITE) != 0) return false;
  std::atomic_ref(*slot).store(reinterpret_cast<void*>(function));
  if (was_sealed) mprotect(start, size, PROT_READ);
  return true;
}

// The slot through which `library` calls the function `name` of another, or null.
inline void** import_slot(void* library, const char* name) {
  link_map* map = nullptr;
  if (dlinfo(library, RTLD_DI_LINKMAP, &map) != 0) return nullptr;
  // glibc has already turned the section's offsets into addresses.
  const auto value = [&](ElfW(Sxword) tag) -> uintptr_t {
    for (const ElfW(Dyn)* entry = map->l_ld; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
  };
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(value(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(value(DT_STRTAB));
  // A library that was built without a PLT has its calls among its other relocations.
  for (const auto& [table, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const auto* first = reinterpret_cast<const ElfW(Rela)*>(value(table));
    for (const auto& relocation : std::span(first, value(bytes) / sizeof *first)) {
      if (std::strcmp(names + symbols[ELF64_R_SYM(relocation.r_info)].st_name, name) == 0) {
        return reinterpret_cast<void**>(map->l_addr + relocation.r_offset);
      }
    }
  }
  return nullptr;
}

// The slots of an exported vtable, as an object's pointer to it sees them. Empty if there is none.
inline std::span<void*> exported_vtable(void* library, const char* name) {
  constexpr size_t kHeader = 2;  // the offset to the top, and the type
  Dl_info info;
  void *table = dlsym(library, name), *symbol = nullptr;
  if (!table || !dladdr1(table, &info, &symbol, RTLD_DL_SYMENT) || !symbol) return {};
  const size_t length = static_cast<const ElfW(Sym)*>(symbol)->st_size / sizeof(void*);
  return std::span(static_cast<void**>(table), length).subspan(kHeader);
}

}  // namespace torcharena
