// Pins the library in the process, as `-z nodelete` does on Linux.
#include <windows.h>

extern "C" BOOL WINAPI DllMain(HINSTANCE self, DWORD reason, LPVOID) {
  if (reason != DLL_PROCESS_ATTACH) return TRUE;
  constexpr DWORD flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
  HMODULE pinned = nullptr;
  return GetModuleHandleExW(flags, reinterpret_cast<LPCWSTR>(self), &pinned);
}
