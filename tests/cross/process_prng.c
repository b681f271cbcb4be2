/* The one function of bcryptprimitives.dll that Rust's standard library imports. Windows 10 has it, and Wine 8 does not. */
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T count) { return RtlGenRandom(bytes, (ULONG)count); }
