// The element types. The 8- and 16-bit floats are only a storage format.
#ifndef ANYSHAPE_TYPES
#define ANYSHAPE_TYPES

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

#endif
