/* Checking the items of a leaf as it is read. */
#ifndef FS_CORE_TREE_ITEM_H
#define FS_CORE_TREE_ITEM_H

#include "fs/core/state.h"

item_check_fn item_check;

#endif
