// Wine 8 has no bcryptprimitives.dll, which Python's extensions in Rust import.
#include <windows.h>

extern "C" BOOLEAN NTAPI SystemFunction036(PVOID buffer, ULONG size);  // RtlGenRandom

extern "C" __declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE buffer, SIZE_T size) {
  return SystemFunction036(buffer, static_cast<ULONG>(size));
}
